"""Of a language model's reply, the answer alone is taken, with its lines where they were."""

from textwrap import indent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuselab.formats.kernelbench import files

RIGHT = "class ModelNew(Model):\n    def forward(self, x):\n        return self.fc(x).relu()\n"
DRAFT = "draft = build()\nclass ModelNew(Model):\n    def forward(self, x):\n        return draft(x)\n"
USES = "class ModelNew(Model):\n    def forward(self, x):\n        return kernel(x)\n"
KERNEL = "def kernel(x):\n    return x.relu()\n"
TAGS_IN_STRINGS = f'NOTE = """\n<think>\n</think>\n<answer>\n"""  # </think> </answer>\n{RIGHT}'
FENCE_IN_DOCSTRING = RIGHT.replace("    def", '    """Use it so:\n\n    ```python\n    m(x)\n    ```\n    """\n    def')


def fenced(code, info="python"):
    return f"```{info}\n{code}```\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replies")

    def read(content, suffix=".md"):
        path = folder / f"reply{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return files.read_file(path, "ModelNew")

    return read


def lines(code):
    return [line for line in code.split("\n") if line.strip()]


ANSWERS = {
    "in a list": f"1. The model:\n\n{indent(fenced(RIGHT), '   ')}",
    "in a nested list": f"- One\n    - Two:\n{indent(fenced(RIGHT), ' ' * 8)}\nDone.",
    "on a list's marker": f"- {indent(fenced(RIGHT), '  ').lstrip()}",
    "after a tab": indent(fenced(RIGHT), "\t"),
    "code less indented than its fence": f"1. So:\n   ```python\n{RIGHT}   ```\n",
    "code more indented than its fence": fenced(indent(RIGHT, "    ")),
    "quoted": f"It said:\n{indent(fenced(RIGHT), '> ')}",
    "info string": fenced(RIGHT, 'python title="new.py"'),
    "braces": fenced(RIGHT, "{.Python}"),
    "another language's name": fenced(RIGHT, "cuda"),
    "longer closing fence": f"```python\n{RIGHT}`````\n",
    "after prose": f"Here it is: {fenced(RIGHT)}",
    "closed on the last line": f"```python\n{RIGHT.rstrip()}```",
    "after a tag": f"<think>\n{fenced(DRAFT)}</think>{fenced(RIGHT)}",
    "between tags": f"<answer>```python\n{RIGHT}```</answer>",
    "before an end token": f"```python\n{RIGHT}```<|im_end|>",
    "bare after reasoning": f"<think>\n{fenced(DRAFT)}</think>\n{RIGHT}",
    "bare on the tag's line": f"<thinking>So.</thinking> {RIGHT}<|im_end|>",
    "bare in tags": f"So:\n<triton>\n{RIGHT}</triton>\nDone.",
    "bare in answer tags": f"{fenced(DRAFT)}<answer>\n{RIGHT}</answer>\n{fenced(DRAFT)}",
    "no opening tag": f"Let me see.\n{fenced(DRAFT)}Good.</think>Here:\n{fenced(RIGHT)}",
    "open fence in the reasoning": f"<think>\n```python\nx = (\n</think>\n{fenced(RIGHT)}",
    "reasoning after it": f"{fenced(RIGHT)}<think>\n{fenced(DRAFT)}</think>\nIt stands.",
    "stray closing tag": f"<think>So.</think>\n{fenced(RIGHT)}</think>\n",
    "tags in prose": f"{fenced(RIGHT)}I left out `<think>` and `</think>`.",
    "channels": f"<|channel|>analysis<|message|>{fenced(DRAFT)}<|end|><|channel|>final<|message|>{fenced(RIGHT)}",
    "channels without tokens": f"analysisWe try\n{fenced(DRAFT)}Go.assistantfinal{fenced(RIGHT)}",
    "after a draft": f"{fenced('build_a_draft = 1 / 0' + chr(10))}{fenced(DRAFT)}Better:\n{fenced(RIGHT)}",
    "a thought channel": f"<|channel>thought\n```\nx = (\n<channel|>{fenced(RIGHT)}",
    "after a draft that was never closed": f"```python\n{DRAFT[:-5]}\nNo, again:\n{fenced(RIGHT)}",
    "after a snippet": f"The step is\n{fenced('y = self.fc(x)' + chr(10))}{fenced(RIGHT)}",
    "before its usage": fenced(RIGHT) + fenced("ModelNew(1)(2)\n") + fenced("python run.py\n", "bash"),
    "before usage that is cut off": f"{fenced(RIGHT)}```python\nmodel = ModelNew(",
    "before a stray fence": f"{fenced(RIGHT)}```\nThat is all.",
    "no closing fence": f"```python\n{RIGHT}",
    "after many blank lines": "\n" * 40_000 + fenced(RIGHT),
    "under a title like a declaration": f"# On coding: kernels\n{fenced(RIGHT)}",
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_answer_alone_is_taken_and_keeps_its_line_numbers(read, name):
    reply = ANSWERS[name]
    file = read(reply)
    assert (file.flaw, lines(file.source.text)) == ("", lines(RIGHT))
    assert all(
        line.strip() in whole for line, whole in zip(file.source.text.split("\n"), reply.split("\n"), strict=False)
    )


@pytest.mark.parametrize(
    "parts",
    [
        ["import os\n", "os.environ['ARCH'] = '9.0'\n", KERNEL, USES],
        [KERNEL + RIGHT, USES],  # a draft that holds what the answer needs
        ["source = 'a'\n" + RIGHT, "source += 'b'\n" + RIGHT],
        ["from kernels import *\n" + RIGHT, USES],
        [KERNEL, "ModelNew = wrap(kernel)\n"],
    ],
)
def test_an_answer_may_be_spread_over_blocks(read, parts):
    reply = "Next:\n".join(map(fenced, parts)) + fenced("ModelNew()(1)\n")
    assert lines(read(reply).source.text) == lines("".join(parts))


@pytest.mark.parametrize("code", [TAGS_IN_STRINGS, FENCE_IN_DOCSTRING], ids=["tags", "fence"])
@pytest.mark.parametrize("form", ["{}", "```python\n{}```", "<think>So.</think>\n{}", "<think>So.</think>```py\n{}```"])
def test_tags_and_fences_in_the_strings_of_valid_code_are_kept(read, code, form):
    assert read(form.format(code), ".py").source.text.strip() == code.strip()


CUT_OFF = {
    "in the reasoning": f"<think>\n{fenced(RIGHT)}But wait",
    "in more reasoning": f"<think>So.</think>\n{fenced(RIGHT)}<think>But wait",
    "in a channel": f"<|channel|>analysis<|message|>{fenced(RIGHT)}But wait",
    "at the end of the reasoning": f"<think>\n{fenced(RIGHT)}</think>\n",
    "before the code": f"{fenced(RIGHT)}</think>\nHere is the",
    "in the answer tags": f"{fenced(RIGHT)}<answer>\nHere is the",
    "before the class": f"{fenced(RIGHT)}Better:\n```python\nimport torch\n",
    "at the fence": f"{fenced(RIGHT)}Better:\n```python",
    "in a statement": f"{fenced(RIGHT)}Better:\n```python\n{RIGHT[:-2]}\n",
    "in a line that is valid so far": f"```python\n{RIGHT.removesuffix('.relu()' + chr(10))}",
    "between lines": f"```python\n{RIGHT.replace('return', 'y =')}",
    "in bare code": f"<think>So.</think>\n{RIGHT[:-2]}",
}


@pytest.mark.parametrize("name", CUT_OFF)
def test_a_reply_that_was_cut_off_is_said_to_be(read, name):
    assert "cut off" in read(CUT_OFF[name]).flaw


def test_a_broken_answer_is_not_replaced_by_its_draft(read):
    file = read(f"{fenced(RIGHT)}Better:\n{fenced(RIGHT.replace('x):', 'x)'))}")
    assert "syntax error" in file.flaw and file.detail == "line 9:     def forward(self, x)"


def test_the_number_of_blocks_is_limited(read):
    assert "limit is 1,000" in read(fenced("x = 1\n") * 1001).flaw


def test_code_that_would_stall_the_compiler_is_refused(read):
    """Compiling this takes memory of the square of its length."""
    assert read(f"import a{'.a' * 100_000}\n{RIGHT}", ".py").flaw


def test_a_long_file_is_read_like_a_short_one(read):
    long = "x = 'é'\n" * 5000
    assert read(long + RIGHT, ".py").source.text == long + RIGHT
    assert read(f"{long}x = )\n{RIGHT}", ".py").detail == "line 5001: x = )"


PIECES = [
    *("```", "```python", "~~~", "\n", "\n", "\r", " ", "    ", "\t", "> ", "- ", "'''", "(", "\\", "\0", "\f", "é"),
    *("<think>", "</think>", "<answer>", "</answer>", "# coding: ", "hex", "utf-7", "+2AA-", "import .", RIGHT, DRAFT),
]
JUMBLES = st.lists(st.sampled_from(PIECES), max_size=20).map("".join)


@settings(max_examples=300)
@given(content=JUMBLES | st.binary(max_size=40), suffix=st.sampled_from([".py", ".md"]))
def test_any_content_gives_valid_code_or_a_flaw(read, content, suffix):
    file = read(content, suffix)
    assert bool(file.flaw) != bool(file.source.text) and not file.read_error
    compile(file.source.text, "", "exec")


@settings(max_examples=200)
@given(reasoning=JUMBLES.filter(lambda text: "think>" not in text and "\0" not in text))
def test_nothing_in_the_reasoning_changes_the_answer(read, reasoning):
    file = read(f"<think>{reasoning}\n</think>\n{fenced(RIGHT)}")
    assert lines(file.source.text) == lines(RIGHT)
