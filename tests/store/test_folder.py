import json

import pytest

import made_up
from fuselab import cli
from fuselab.run import resume
from fuselab.store.folder import SweepFolder


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("sweep.json", '{"format": 99}', "format 99"),
        ("records/a/b/c.json", "{", "c.json is damaged"),
        ("sweep.json", None, "not a sweep folder"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused_with_the_cause(tmp_path, capsys, file, text, message):
    SweepFolder(tmp_path).save(made_up.sweep().manifest)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text) if text else (tmp_path / file).unlink()
    assert cli.main(["report", str(tmp_path)]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("eager copy", {}, "eager copy.json is a copy of the row"),
        ("fused", {"variant": "fused"}, "does not plan"),
        ("eager", {"timing": {"samples_ms": []}}, "eager.json is damaged: timing samples_ms"),
    ],
)
def test_a_record_that_was_copied_or_has_no_samples_is_named_and_a_resume_sets_it_aside(
    tmp_path, capsys, name, edit, message
):
    folder, sweep = SweepFolder(tmp_path), made_up.sweep(row := made_up.row("eager", 1))
    folder.save(manifest := sweep.manifest.model_copy(update={"config": {"timed": True}}))
    folder.add(row)
    (good,) = folder.row_files()
    good.with_name("._eager.json").write_bytes(b"\0")  # as macOS leaves them
    (bad := good.with_stem(name)).write_text(json.dumps(json.loads(good.read_text()) | edit))
    assert cli.main(["report", str(tmp_path)]) == 2 and message in capsys.readouterr().err
    assert resume.open_for_writing(folder, manifest, [row.key]) == ({row.key} if bad != good else set())
    assert bad.with_suffix(".json.damaged").exists() and len(folder.read().rows) == (bad != good)
