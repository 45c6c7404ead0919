"""`fuselab sweep MODEL.py...`, run as a user runs it."""

import codecs
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from commands import fuselab, runs_in

EXAMPLES = Path(__file__).parents[2] / "examples/models"
MODEL = """
import torch
from torch import nn

batch_size, in_features, out_features, groups = 64, 32, 48, 4

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(in_features, out_features), {norm}

    def forward(self, x):
        return {forward}

def get_inputs():
    return [torch.rand(batch_size, in_features)]

def get_init_inputs():
    return []
"""
FILES = {
    "grouped": MODEL.format(norm="nn.GroupNorm(groups, out_features)", forward="self.norm(self.linear(x).tanh())"),
    "no_gemm": MODEL.format(norm="None", forward="x * 0"),
    "branches": MODEL.format(norm="None", forward="self.linear(x) if x.max() > 0 else x"),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def swept(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    for name, text in FILES.items():
        (home / f"{name}.py").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    shutil.copy(EXAMPLES / "classifier.py", home)
    shapes = f"shapes.{request.param}=[9x20x24,9x20x7]"
    settings = [
        f"device={request.param}",
        shapes,
        "variants=[eager,manual_tiled,faulty_no_scale]",
        "timing.budget_s=0.01",
    ]
    done = fuselab(home, "sweep", ".", *settings, "out=sweep")
    assert done.returncode == 0, done.stdout + done.stderr
    return home, pd.read_csv(home / "sweep/results.csv").fillna({"cause": "", "notes": ""})


@pytest.mark.slow
def test_each_model_gets_rows_that_say_what_ran_where_or_why_not(swept):
    home, table = swept
    rows = table[table.variant == "manual_tiled"].set_index(["workload", "out_features"])
    assert len(table) == 4 * 2 * 3 == len(runs_in(home)[1]) - 1
    assert rows.loc["classifier"].status.tolist() == ["correct", "correct"] and rows.loc["classifier"].speedup.min() > 0
    assert rows.loc["classifier"]["shape"].tolist() == ["classes=7,tokens=9,width=20", "9x20x24"]
    assert re.search("epilogue has tanh.*results for group_norm.*Inductor.*group_norm", rows.notes["grouped", 24])
    assert re.search("refuses these sizes.*divisible by num_groups", rows.cause["grouped", 7])
    assert "no fp32 matrix product" in rows.cause["no_gemm", 7] and "cannot trace" in rows.cause["branches", 7]
    assert table[table.variant == "faulty_no_scale"].cause.str.contains("built-in scale_batchnorm only").all()
    assert table[table.variant == "eager"].status.value_counts().to_dict() == {"correct": 7, "skipped": 1}


@pytest.mark.slow
def test_the_report_of_many_models_has_one_figure_and_the_generated_source(swept):
    page = (swept[0] / "sweep/report.html").read_text()
    assert page.count("<img") == 1 and page.index("<img") < page.index("<h2")
    assert (
        "tanhf(z)" in page and "no fp32 matrix product, so there is no epilogue to fuse" in page and "all zeros" in page
    )


@pytest.mark.slow
def test_a_resume_measures_nothing_again_and_refuses_an_edited_model(swept):
    home, _ = swept
    assert "missing 0 of 24" in fuselab(home, "repeat", "sweep", "out=sweep").stdout
    (home / "no_gemm.py").write_text(FILES["no_gemm"].replace("* 0", "* 2"))
    assert "the source of model no_gemm has changed" in fuselab(home, "repeat", "sweep", "out=sweep").stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "missing.py is neither a file nor a folder"),
        (["grouped.py", "other/grouped.py"], "two models would both be called grouped"),
        (["empty.py"], "empty.py defines no class Model"),
        (["grouped.py", "group=2"], "did you mean 'groups'"),
        (["grouped.py", "precision=tf32"], "see eager_tf32 in a sweep in fp32"),
        (["grouped.py", "strict=true"], "`fuselab check` only"),
        (["grouped.py", "workloads=sigmoid_residual"], "unknown workload"),
    ],
)
def test_bad_usage_is_refused_with_its_cause(tmp_path, arguments, words):
    (tmp_path / "other").mkdir()
    for name, text in {"grouped.py": FILES["grouped"], "other/grouped.py": FILES["grouped"], "empty.py": ""}.items():
        (tmp_path / name).write_text(text)
    done = fuselab(tmp_path, "sweep", *arguments)
    assert done.returncode == 2 and words in done.stderr
