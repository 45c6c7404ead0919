import errno
import os
from pathlib import Path

import pytest

from attempts import LINEAR, write
from fuselab.formats.kernelbench import files
from fuselab.spec.errors import UsageError

GOOD = LINEAR.candidate()


def candidates(reference, *names):
    return files.read_candidates(names, files.read_reference(reference))


@pytest.mark.parametrize(
    ("content", "flaw"),
    [
        (b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n").encode(), ""),
        (f"```\n{GOOD}".encode(), ""),
        (f"Sure!\n\n~~~py\n{GOOD}~~~\nDone.".encode(), ""),
        (f"Text\n```python\n{GOOD}    )\n```".encode(), f"at line {GOOD.count(chr(10)) + 3}"),
        (GOOD.encode("utf-16"), "not UTF-8"),
        (b"", "no class ModelNew"),
        (b"\0", "syntax error"),
        (b"#" * 2**21, "limit of 1 MiB"),
        (b"# coding: hex\n" + GOOD.encode(), "encoding that it declares"),
        (b"# coding: punycode\n" + GOOD.encode(), "encoding that it declares"),
        (b"# coding: unicode_escape\nModelNew = '\\ud800'", "syntax error"),
    ],
    ids=[
        "BOM and CRLF",
        "open fence",
        "tildes",
        "error in a fence",
        "UTF-16",
        "empty",
        "NUL",
        "huge",
        "hex",
        "punycode",
        "surrogate",
    ],
)
def test_a_file_is_read_as_it_comes_or_has_its_flaw_named(tmp_path, content, flaw):
    reference, _ = write(tmp_path, LINEAR, {})
    (tmp_path / "a.py").write_bytes(content)
    (file,) = candidates(reference, str(tmp_path / "a.py"))
    assert flaw in file.flaw and (file.flaw or file.source.text.strip() == GOOD.strip())
    assert bool(flaw) == bool(file.flaw)


@pytest.fixture
def unreadable(monkeypatch):
    """Makes every file whose name starts with `locked` refuse to be read, even for root."""
    plain = Path.open

    def refusing(path, mode="r", *args, **kwargs):
        if path.name.startswith("locked") and "r" in mode:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return plain(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", refusing)


def test_a_file_that_cannot_be_read_stays_in_its_folders_list_and_has_no_flaw(tmp_path, unreadable):
    reference, folder = write(tmp_path, LINEAR, {"good": GOOD, "locked": GOOD})
    Path(folder, "locked_reply.md").write_text(GOOD)
    Path(folder, "dangling.py").symlink_to("nowhere.py")
    Path(folder, "loop.py").symlink_to("loop.py")
    os.mkfifo(Path(folder, "pipe.py"))
    found = candidates(reference, folder)
    assert {file.stem: file.read_error for file in found} == {
        "dangling": "Dangling symbolic link",
        "good": "",
        "locked": "Permission denied",
        "locked_reply": "Permission denied",
        "loop": os.strerror(errno.ELOOP),
        "pipe": "Not a regular file",
    }
    assert not any(file.flaw for file in found)


def test_a_model_that_cannot_be_read_is_refused(tmp_path, unreadable):
    (tmp_path / "locked.py").write_text(LINEAR.reference)
    with pytest.raises(UsageError, match=r"reference .* cannot be read: Permission denied"):
        files.read_reference(str(tmp_path / "locked.py"))
    with pytest.raises(UsageError, match=r"model .* cannot be read: Permission denied"):
        files.read_models([str(tmp_path)])


def test_a_candidate_whose_helper_cannot_be_read_has_no_flaw(tmp_path, unreadable):
    (tmp_path / "locked_ops.py").write_text("")
    (tmp_path / "gone.cu").symlink_to("nowhere.cu")
    errors = []
    for line in ("import locked_ops", "load('gone.cu')"):
        (tmp_path / "a.py").write_text(f"{line}\n{GOOD}")
        file = files.read_file(tmp_path / "a.py", "ModelNew")
        errors.append(file.flaw + file.read_error)
    assert errors == [
        "Permission denied (locked_ops.py, which it uses)",
        "Dangling symbolic link (gone.cu, which it uses)",
    ]


def test_every_reply_in_a_folder_is_a_candidate_and_no_document_is(tmp_path):
    fenced = f"```python\n{GOOD}```\n"
    replies = {
        "right.md": f"# A kernel\n{fenced}",
        "as_text.txt": fenced,
        "broken.md": fenced.replace("):", ")"),
        "cut_in_reasoning.md": "<think>\nFirst,",
        "cut_in_code.md": "# A kernel\n```python\nimport torch\nsource = (",
        "refusal.md": "I cannot write that kernel.",
        "empty.md": "",
    }
    documents = {
        "README.md": f"Each file looks so:\n{fenced}",
        "my_notes.md": "The second one is quicker.",
        "design.md": "# Design\nEach file has a `ModelNew`, and no `<think>` tag.\n```python\nx = 1\n```\n",
        "level_1_prompt.txt": fenced,
        "requirements.txt": "torch",
    }
    reference, folder = write(tmp_path, LINEAR, {})
    for name, text in (replies | documents).items():
        Path(folder, name).write_text(text)
    found = {Path(file.source.path).name: file for file in candidates(reference, folder)}
    assert found.keys() == replies.keys()
    assert {name for name, file in found.items() if not file.flaw} == {"right.md", "as_text.txt"}
