"""`from fuselab import Judge`."""

import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from hydra import initialize
from hydra.core.global_hydra import GlobalHydra

from attempts import ATTENTION, LINEAR, MLP
from commands import eventually
from fuselab import Judge
from fuselab.run.examiner import Examiner
from fuselab.run.truths import CaseTruths
from fuselab.runtime.pool import Pool
from fuselab.spec.errors import UsageError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("model.py").write_text(LINEAR.reference)


def test_each_kind_of_attempt_gets_its_feedback_from_one_truth_and_nothing_is_left(monkeypatch):
    with Judge("model.py", device="cpu", batch=8, timeout_s=2, timing={"budget_s": 0.01}) as judge:
        monkeypatch.delattr(CaseTruths, "_compute_trials")
        raising = LINEAR.candidate("y = self.fc(x); return y @ y")
        line = raising.splitlines().index("        return y @ y") + 1
        raised = judge.check(raising)
        assert raised.status == "crashed" and f'"candidate.py", line {line}' in raised.feedback
        assert "return y @ y" in raised.feedback
        broken = judge.check("class ModelNew(Model):\n    def forward(self, x)\n        return x\n")
        assert broken.status == "invalid" and "line 2:     def forward(self, x)" in broken.feedback
        assert judge.check(LINEAR.candidate("os.abort()")).status == "crashed"
        wrong = judge.check(LINEAR.candidate("return torch.tanh(self.fc(x))"))
        assert (wrong.status, wrong.speedup) == ("wrong", None) and wrong.cause_kind and wrong.cause in wrong.feedback
        right = judge.check(f"Here it is:\n```python\n{LINEAR.candidate()}```\n")
        assert (right.status, right.cause_kind, right.rows[0]["batch"]) == ("correct", "", 8)
        assert right.speedup or right.rows[0]["disturbed"]
        assert "and eager's" in right.feedback and right.feedback.count("aten::tanh") == 2
    assert sorted(map(str, Path().iterdir())) == ["cache", "model.py"] and not list(
        Path("cache/fuselab").glob("candidates/*")
    )
    with pytest.raises(UsageError, match="closed"):
        judge.check(raising)


def test_it_goes_on_after_an_interrupt_and_keeps_its_rows_if_asked_inside_a_hydra_program(monkeypatch):
    def ctrl_c(*_, **__):
        raise KeyboardInterrupt

    Path("mine.py").write_text(LINEAR.candidate())
    with initialize(version_base="1.3"), Judge(Path("model.py"), device="cpu", timed=False, out="it's out") as judge:
        assert GlobalHydra.instance().is_initialized()
        assert judge.check("Sorry.").status == "invalid"
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(Examiner, "examine", ctrl_c)
            judge.check(Path("mine.py"))
        result = judge.check(Path("mine.py"))
    assert (result.status, result.speedup) == ("correct", None)
    assert list(pd.read_csv("it's out/results.csv").status) == ["correct", "invalid", "correct"]
    assert Path("it's out/report.html").exists() and not Path("mlflow.db").exists()


OWN_KERNEL = """
@torch.library.custom_op("mine::finish", mutates_args=())
def finish(z: torch.Tensor) -> torch.Tensor:
    time.sleep(0.04)  # far longer than a busy machine holds up the Linear before it
    return torch.from_numpy(3 * numpy.tanh(z.numpy()))
"""
WITH_A_KERNEL = LINEAR.candidate("return finish(self.fc(x))", top=f"import numpy{OWN_KERNEL}")
QUICK = {"device": "cpu", "timing": {"budget_s": 0.01}}


def test_a_batch_over_many_problems_comes_back_in_order_and_a_bad_reference_costs_only_its_own():
    Path("mine.py").write_text(LINEAR.candidate())
    pairs = [
        (Path("model.py"), WITH_A_KERNEL),
        (MLP.reference, MLP.candidate("return x")),
        ("def broken(:", MLP.candidate()),
        (f"{MLP.reference}\nos.abort()", MLP.candidate()),
        (Path("absent.py"), MLP.candidate()),
        (ATTENTION.reference, ATTENTION.candidate()),  # it has no batch
        (Path("model.py"), Path("mine.py")),
        (Path("model.py"), Path("absent.py")),
        (Path("model.py"), WITH_A_KERNEL),
    ]
    with Judge(batch=8, **QUICK) as judge:
        results = judge.check_many(pairs)
        assert judge.check_many([]) == []
        with pytest.raises(TypeError, match="pair 0"):
            judge.check_many([MLP.candidate()])
        with pytest.raises(UsageError, match="check_many"):
            judge.check(MLP.candidate())
    statuses = ["correct", "wrong", *["unjudged"] * 3, "correct", "correct", "skipped", "correct"]
    assert [result.status for result in results] == statuses and results[0] is results[-1]
    assert "syntax error" in results[2].cause and "SIGABRT" in results[3].cause and "cannot be read" in results[4].cause
    assert results[0].own_kernel and results[0].own_kernel_share > 0.5 and results[0].rows[0]["batch"] == 8
    assert (results[6].own_kernel, results[6].own_kernel_share, results[6].fails_on) == (False, 0, "")
    assert "Where eager's time goes" in results[6].feedback


def test_threads_share_one_judge_whose_truths_stay_within_their_bound():
    problems = [LINEAR._replace(forward=f"{LINEAR.forward} + {number}") for number in range(4)]

    def statuses(problem):
        attempts = (problem.candidate(), "Sorry.")
        return [result.status for result in judge.check_many((problem.reference, one) for one in attempts)]

    with Judge(timed=False, trace=False, truths_gib=40e3 / 2**30, **QUICK) as judge, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(statuses, problems)) == [["correct", "invalid"]] * 4
        kept = [file.stat().st_size for file in judge._session._pool.scratch.rglob("*") if file.is_file()]
        assert 0 < sum(kept) <= 40e3
        assert statuses(problems[0]) == ["correct", "invalid"]


def test_the_example_reward_pays_only_for_a_right_kernel_of_its_own():
    reward_from = runpy.run_path(str(Path(__file__).parents[2] / "examples/reward.py"))["kernel_reward_from"]
    texts = [WITH_A_KERNEL, LINEAR.candidate(), "I cannot."]
    completions = [[{"role": "assistant", "content": f"```python\n{text}\n```"}] for text in texts]
    with Judge(**QUICK) as judge:
        rewards = reward_from(judge)(
            prompts=[""] * 3, completions=completions, completion_ids=[[]] * 3, reference=[LINEAR.reference] * 3
        )
    assert rewards[0] > 0.3 and rewards[1:] == [0, 0]


def test_what_is_built_is_judged_while_the_rest_builds_and_no_build_runs_during_a_timing(monkeypatch):
    building = "import subprocess\nwhile not os.path.exists('go'): open('ticks', 'a').write('.'); time.sleep(0.01)"
    ticks_in_timings = []
    paused = Pool.paused

    @contextmanager
    def watched(pool):
        eventually(lambda: list(Path("cache").rglob("ticks")))
        (ticks,) = Path("cache").rglob("ticks")
        with paused(pool):
            time.sleep(0.1)
            before = ticks.stat().st_size
            yield
            ticks_in_timings.append(ticks.stat().st_size - before)
        (ticks.parent / "go").touch()

    monkeypatch.setattr(Pool, "paused", watched)
    with Judge(**QUICK) as judge:
        results = judge.check_many((Path("model.py"), LINEAR.candidate(top=top)) for top in (building, ""))
    assert [result.status for result in results] == ["correct"] * 2 and set(ticks_in_timings) == {0}
