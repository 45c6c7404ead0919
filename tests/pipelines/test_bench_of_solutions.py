"""`fuselab bench` on SOL-ExecBench's and flashinfer-bench's files, run as a user runs it."""

import json
import shutil

import pandas as pd
import pytest

from attempts import put
from commands import fuselab, runs_in
from manual import unprinted
from sol_files import EXAMPLE, definition, lines, put_solutions, solution, workload

QUICK = ["variants=eager", "timing.budget_s=0.01", "trace=false"]


def traces_in(path):
    return {trace["solution"]: trace for trace in map(json.loads, path.read_text().splitlines())}


def outcomes(done):
    rows = json.loads(done.stdout)["rows"]
    return {row["variant"].partition(".")[2]: (row["status"], row["their_status"]) for row in rows if row["run"]}


@pytest.mark.slow
def test_the_example_gives_both_verdicts_scores_traces_and_a_report(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    put_solutions(tmp_path / "solutions", **{"bad<b>": solution(of="scaled_rms_norm", languages=[])})
    done = fuselab(
        tmp_path, "bench", "problems", "solutions", "workloads=smallest", "device=cpu", *QUICK, "out=out", "--json"
    )
    assert done.returncode == 1 and outcomes(done) == {
        "bad<b>": ("invalid", None),
        "rms_cuda-solution": ("skipped", None),
        "rms_in_place-solution": ("correct", "PASSED"),
        "rms_no_weight-solution": ("wrong", "PASSED"),
        "rms_triton-solution": ("skipped", None),
        "softmax_recomputed-solution": ("correct", "PASSED"),
    }
    assert "bad<b>.json breaks the schema at spec.languages" in done.stderr
    assert unprinted("docs/sol.md", done.stderr.replace("1 invalid, ", "")) == []  # that one is not the example's
    assert runs_in(tmp_path)[1][0].data.metrics["solutions.level1.fast_0"] == pytest.approx((1 / 5 + 1) / 2)

    traces = traces_in(tmp_path / "out/runs/solutions/traces/scaled_rms_norm.jsonl")
    right, wrong = (traces[name]["evaluation"] for name in ("rms_in_place", "rms_no_weight"))
    assert len(traces) == 2 and traces["rms_in_place"]["workload"]["uuid"] == "rms-7"
    assert right["performance"]["speedup_factor"] > 0 == wrong["performance"]["speedup_factor"]
    assert wrong["log"].startswith("fuselab: wrong. The cause is")
    page = (tmp_path / "out/report.html").read_text().replace("<wbr>", "")
    assert "KernelBench" not in page and "bad<b>" not in page and "solutions/rms_no_weight/solution.json" in page


@pytest.mark.slow
def test_a_trace_set_resumes_follows_its_solutions_and_can_be_repeated_and_compared(tmp_path):
    def bench(*overrides):
        return fuselab(tmp_path, "bench", "set", "set", "device=cpu", "timed=false", *QUICK, "out=out", *overrides)

    listed = lines({"definition": "scale", "workload": workload(rows)} for rows in (8, 16))
    put(tmp_path / "set", {"definitions/op/scale.json": json.dumps(definition()), "workloads/op/scale.jsonl": listed})
    adds = solution("def run(x, factor, y):\n    y.fill_(float('nan'))\n", languages=None, language="python")
    put_solutions(tmp_path / "set/solutions", one=adds, two=solution(entry_point="run"))
    assert outcomes(bench("workloads=1", "--json"))["solutions-one"] == ("wrong", "INCORRECT_NUMERICAL")
    evaluation = traces_in(tmp_path / "out/runs/set/traces/scale.jsonl")["mine"]["evaluation"]
    assert evaluation["correctness"] == {"max_relative_error": "NaN", "max_absolute_error": "NaN"}

    put_solutions(tmp_path / "set/solutions", one=solution())
    (tmp_path / "set/solutions/two.json").unlink()
    done = bench()
    assert done.returncode == 0 and "the missing 3 of 4 rows" in done.stdout and "its file was deleted" in done.stdout
    assert pd.read_csv(tmp_path / "out/scores.csv")[["samples", "correct"]].to_numpy().tolist() == [[1, 1]]
    assert fuselab(tmp_path, "repeat", "out", "workloads=2", "out=again").returncode == 0
    compared = json.loads(fuselab(tmp_path, "compare", "out", "again", "--json").stdout)
    assert sorted(row["outcome"] for row in compared["rows"]) == ["gone", "gone", "same", "same"]


@pytest.mark.gpu
def test_the_examples_triton_and_cuda_solutions_are_correct_and_run_their_own_kernels(tmp_path):
    folders = EXAMPLE / "problems", EXAMPLE / "solutions"
    done = fuselab(tmp_path, "bench", *folders, "problems=1", "workloads=smallest", "variants=eager", "--json")
    rows = {row["variant"]: row for row in json.loads(done.stdout)["rows"]}
    for name in ("solutions.rms_cuda-solution", "solutions.rms_triton-solution"):
        assert [rows[name][key] for key in ("status", "their_status", "own_kernel")] == ["correct", "PASSED", "yes"]
