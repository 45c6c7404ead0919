"""`fuselab bench`, run as a user runs it."""

import json
import math
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from attempts import LINEAR, MLP, put
from commands import fuselab, runs_in
from manual import unprinted

EXAMPLE = Path(__file__).parents[2] / "examples/bench"
QUICK = ["device=cpu", "variants=eager", "timing.budget_s=0.01"]


def attempt(level, problem, sample=0, suffix="py"):
    return f"level_{level}_problem_{problem}_sample_{sample}_kernel.{suffix}"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    home = tmp_path_factory.mktemp("example")
    shutil.copytree(EXAMPLE, home, dirs_exist_ok=True)
    put(home / "runs/first", {"notes<b>.py": "", attempt(1, 9): "", "generation_config.yaml": ""})
    command = ["bench", "problems", "runs/first", "runs/second", "shrink=true", *QUICK, "out=out"]
    return home, command, fuselab(home, *command, "--json")


@pytest.mark.slow
def test_the_example_gives_rows_scores_and_kernelbenchs_files(example):
    home, _, done = example
    answer, table = json.loads(done.stdout), pd.read_csv(home / "out/results.csv")
    assert done.returncode == 1 and list(answer["rows"][0]) == list(table.columns)
    found = {
        (r["run"], r["problem"], r["sample"]): f"{r['status']} {r['kernelbench']}" for r in answer["rows"] if r["run"]
    }
    assert found == {
        ("first", 1, 0): "wrong pass",
        ("first", 1, 1): "wrong fail",
        ("first", 2, 0): "correct pass",
        ("first", 2, 1): "invalid None",
        ("first", 3, 0): "unjudged pass",
        ("second", 1, 0): "correct pass",
        ("second", 1, 1): "correct pass",
        ("second", 2, 0): "correct pass",
        ("second", 2, 1): "crashed fail",
    }
    assert list(table.variant).count("eager") == 3 and table["shape"].str.contains("batch_size=").all()
    scores = pd.read_csv(home / "out/scores.csv").set_index("run")
    assert list(scores.fast_0) == pytest.approx([1 / 6, 1 / 2], 1e-5) and list(scores.not_judged) == [1, 0]
    theirs = json.loads((home / "out/runs/second/eval_results.json").read_text())
    assert {
        key: [(e["sample_id"], e["correctness"], e["runtime"] > 0) for e in own] for key, own in theirs.items()
    } == {
        "1": [(0, True, True), (1, True, True)],
        "2": [(0, True, True), (1, False, False)],
    }
    assert len(answer["left_out"]) == 2 and "notes<b>.py" in done.stderr and "no problem 9 of level 1" in done.stderr
    assert unprinted("docs/bench.md", done.stderr) == []
    runs = runs_in(home)[1]
    assert len(runs) == len(table) + 1 and runs[0].data.metrics["second.level1.fast_0"] == 0.5


@pytest.mark.slow
def test_the_report_leads_from_each_sample_to_its_verdict_and_can_be_rebuilt(example):
    home = example[0]
    page = (home / "out/report.html").read_text()
    targets = re.findall(r'<a class="mark \w+" href="#([\w-]+)"', page)
    assert len(set(targets)) == 9 and all(page.count(f'id="{target}"') == 1 for target in targets)
    assert "notes&lt;b&gt;" in page and "notes<b>" not in page
    assert "level1_3_Linear_max_centred" in page.partition('<h2 id="undecidable">')[2].partition("<h2")[0]
    differences = page.partition('<h2 id="differ">')[2].partition("<h2")[0]
    assert "first, level 1, problem 1, sample 0" in differences.replace("&nbsp;", " ")
    (home / "out/report.html").unlink()
    assert fuselab(home, "report", "out").returncode == 0 and (home / "out/report.html").read_text() == page


@pytest.mark.slow
def test_it_resumes_and_takes_in_another_run_which_compare_pairs_by_sample(example):
    home = example[0]
    shutil.copytree(home / "out", home / "grown")
    put(home, {f"third/{attempt(1, 2, 0, 'md')}": "No."})
    done = fuselab(home, "bench", "problems", "third", "shrink=true", *QUICK, "out=grown")
    assert "the missing 1 of 2 rows" in done.stdout and "To measure the missing" not in done.stdout
    scores = pd.read_csv(home / "grown/scores.csv")
    assert list(scores.run) == ["first", "second", "third"] and list(scores.samples) == [5, 4, 1]

    for run, out in (("runs/second", "old"), ("third", "new")):
        fuselab(home, "bench", "problems", run, "problems=2-2", "shrink=true", "timed=false", *QUICK, f"out={out}")
    assert pd.read_csv(home / "old/results.csv").latency_ms.isna().all()
    done = fuselab(home, "compare", "old", "new", "--json")
    answer = json.loads(done.stdout)
    assert done.returncode == 1 and [answer[f"{side}_scores"][0]["fast_0"] for side in ("old", "new")] == [0.5, 0]
    assert {row["sample"]: row["outcome"] for row in answer["rows"]} == {None: "same", 0: "verdict", 1: "gone"}


@pytest.mark.slow
def test_a_folder_follows_runs_that_share_a_name_and_attempts_that_are_mended_moved_or_deleted(tmp_path):
    def bench(*runs):
        done = fuselab(tmp_path, "bench", "level1", *runs, "timed=false", *QUICK, "out=out")
        scores = pd.read_csv(tmp_path / "out/scores.csv")
        return done.stdout, {line.run: (line.correct, line.samples) for line in scores.itertuples()}

    right, prose = LINEAR.candidate(), "No code."
    put(tmp_path, {"level1/1_a.py": LINEAR.reference, f"b/run/{attempt(1, 1)}": prose})
    put(tmp_path / "a/run", {attempt(1, 1, 0): right, attempt(1, 1, 1): prose, attempt(1, 1, 2): prose})
    assert bench("a/run")[1] == {"run": (1, 3)}
    assert bench("b/run")[1] == {"run": (1, 3), "run#2": (0, 1)}

    put(tmp_path / "a/run", {attempt(1, 1, 1): right})
    (tmp_path / "a/run" / attempt(1, 1, 2)).unlink()
    printed, scores = bench("b/run", "a/run")
    assert scores == {"run": (2, 2), "run#2": (0, 1)} and "the missing 1 of 4 rows" in printed
    gone = "run/level_1_problem_1_sample_2_kernel: its file was deleted"
    assert gone in printed and gone in (tmp_path / "out/report.html").read_text()
    assert len(runs_in(tmp_path)[1]) == 4 + 1

    (tmp_path / "a").rename(tmp_path / "moved")
    printed, scores = bench("moved/run")
    assert scores == {"run": (2, 2), "run#2": (0, 1)} and "the missing 0 of" in printed and gone in printed
    untimed = json.loads((tmp_path / "out/runs/run/eval_results.json").read_text())["1"]
    assert [entry["correctness"] and math.isnan(entry["runtime"]) for entry in untimed] == [True, True]
    assert list(pd.read_csv(tmp_path / "out/scores.csv").own_fast_0) == [0, 0] and "0% (own_fast_0)" in printed


@pytest.mark.slow
def test_jobs_share_a_bench_and_a_problem_that_cannot_be_set_up_costs_only_its_own_rows(tmp_path):
    broken = f"import not_installed\n{MLP.reference}"
    put(tmp_path, {"kb/level1/1_a.py": LINEAR.reference, "kb/level2/2_b.py": broken, "kb/level2/3_c.py": broken})
    put(tmp_path / "run", {attempt(1, 1): LINEAR.candidate(), attempt(2, 2): MLP.candidate()})
    command = ["bench", "kb", "run", "problems=all", "timed=false", "shrink=true", *QUICK, "out=out"]
    done = fuselab(tmp_path, *command, "-m", "hydra/launcher=submitit_local")
    scores = pd.read_csv(tmp_path / "out/scores.csv")
    assert "2 local jobs" in done.stdout and "not_installed" in done.stdout
    assert scores[["level", "problems", "correct", "not_judged"]].to_numpy().tolist() == [[1, 1, 1, 0], [2, 2, 0, 1]]
    put(tmp_path, {"kb/level2/2_b.py": MLP.reference})
    done = fuselab(tmp_path, *command)
    assert done.returncode == 0 and "the missing 2 of 4 rows" in done.stdout
    assert list(pd.read_csv(tmp_path / "out/scores.csv").fast_0) == [1, 0.5]
    assert (tmp_path / "out/runs/run/level2/eval_results.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere run", "nowhere is not a folder of problems"),
        ("run run", "is not named like level1"),
        ("level1 nowhere", "a run is a folder of level_L"),
        ("level1 level1", "no run has a file"),
        ("level1 seed=1", "give at least one RUN"),
        ("level1 run problems=2-5", "no run attempts problems=2-5"),
        ("level1 run problems=first", "numbers and ranges"),
        ("level1 run hiden_size=3", "did you mean 'hidden_size'?"),
        ("level1 run -m seed=1,2", "can differ only in problems"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(tmp_path, arguments, message):
    put(tmp_path, {"level1/1_a.py": LINEAR.reference, f"run/{attempt(1, 1)}": LINEAR.candidate()})
    done = fuselab(tmp_path, "bench", *arguments.split(), "--json")
    assert done.returncode == 2 and message in json.loads(done.stdout)["error"] and not (tmp_path / "sweeps").exists()
