"""`fuselab sweep precision=bf16`, run as a user runs it."""

import pandas as pd
import pytest

from commands import TINY, fuselab, runs_in
from fuselab.store.folder import SweepFolder

pytestmark = pytest.mark.slow
SWEEP = ["sweep", *TINY, "variants=[eager,fused,tuned]", "trace=false", "out=sweep"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    done = fuselab(folder, *SWEEP, "precision=bf16")
    assert done.returncode == 0 and "the fastest in bf16" in done.stdout, done.stdout + done.stderr
    return folder


def test_a_built_in_model_is_cast_traced_and_timed_against_an_eager_of_its_type(home):
    table = pd.read_csv(home / "sweep/results.csv").set_index("variant")
    assert table.status.to_dict() == {"eager": "correct", "fused": "correct", "tuned": "skipped"}
    assert set(table.precision) == {"bf16"} and table.rel_error[["eager", "fused"]].between(1e-4, 1e-2).all()
    assert table.speedup["fused"] > 0 and "epilogue has sigmoid" in table.notes["fused"]
    assert "only for an NVIDIA GPU" in table.cause["tuned"]
    assert {run.data.params["precision"] for run in runs_in(home)[1]} == {"bf16"}


def test_its_work_and_ceilings_are_those_of_the_type(home):
    sweep = SweepFolder(home / "sweep").read()
    (fused,) = (row for row in sweep.rows if row.variant == "fused")
    operands, passes_over_the_output = 4 * 5 + 6 * 5, 3
    assert (fused.work.unit, fused.work.bytes) == ("bf16", 2 * (operands + passes_over_the_output * 4 * 6))
    assert sweep.evidence.ceilings.flops_per_s.keys() == {"fp32", "bf16", "fp16"}


def test_its_folder_refuses_another_type(home):
    done = fuselab(home, *SWEEP, "precision=fp16")
    assert done.returncode == 2 and "precision was bf16 and is fp16" in done.stderr
