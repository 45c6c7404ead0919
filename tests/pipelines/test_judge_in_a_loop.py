"""`from fuselab import Judge`."""

from pathlib import Path

import pandas as pd
import pytest
from hydra import initialize
from hydra.core.global_hydra import GlobalHydra

from attempts import LINEAR
from fuselab import Judge
from fuselab.run.examiner import Examiner
from fuselab.run.truths import CaseTruths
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
    def ctrl_c(*_):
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
