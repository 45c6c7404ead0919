"""Gradients and probes in `fuselab check`, `fuselab bench` and `Judge`."""

import csv
import json

import pytest

from attempts import Problem, check, put, write
from commands import fuselab
from fuselab import Judge

pytestmark = pytest.mark.slow
SCALED = Problem(
    "rows, width = 12, 64",
    "torch.randn(rows, width)",
    "width",
    "self.gain = nn.Parameter(torch.randn(width))",
    "return x.sin() * self.gain",
)
FUNCTION = """
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x.sin() * gain

    @staticmethod
    def backward(ctx, dy):
        x, gain = ctx.saved_tensors
        {}
"""
OPERATOR = """
@torch.library.custom_op("mine::scaled", mutates_args=())
def scaled(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x.sin() * gain
"""
QUICK = ["device=cpu", "variants=eager", "timing.budget_s=0.01", "out=out"]


def with_backward(body):
    return SCALED.candidate("return Scaled.apply(x, self.gain)", top=FUNCTION.format(body))


RIGHT = with_backward("return dy * gain * x.cos(), (dy * x.sin()).sum(0)")
FIRST_ROW = with_backward("return dy * gain * x.cos(), (dy[:1] * x.sin()).sum(0)")
FORWARD_ONLY = SCALED.candidate("return torch.from_numpy(x.detach().numpy()).sin() * self.gain.detach()")
WHOLE_TILES = SCALED.candidate("y = x.sin() * self.gain; y[:, x.shape[1] // 32 * 32 :] = 0; return y")


def lines_in(folder):
    with (folder / "results.csv").open() as file:
        return {line["variant"]: line for line in csv.DictReader(file)}


def test_a_backward_pass_of_its_own_is_judged_and_one_that_was_never_written_is_not(tmp_path):
    unwritten = {
        "forward_only": FORWARD_ONLY,
        "raises": with_backward("raise RuntimeError('Backward is not implemented')"),
        "gives_nothing": with_backward("return None, None"),
        "operator": SCALED.candidate("return scaled(x, self.gain)", top=OPERATOR),
    }
    own = {
        "right": RIGHT,
        "first_row": FIRST_ROW,
        "missing": with_backward("return dy * gain * x.cos(), None"),
        "crashes": with_backward("os.abort()"),
    }
    rows = check(tmp_path, SCALED, unwritten | own, "timed=false")
    kinds = {name: rows[name].verdict.kind for name in unwritten | own}
    assert kinds == dict.fromkeys([*unwritten, "right"], "") | {
        "first_row": "indexing",
        "missing": "missing_gradient",
        "crashes": "crashed",
    }
    assert "gradient of gain" in rows["first_row"].verdict.cause
    assert {name for name, row in rows.items() if "its gradients were judged" in "".join(row.verdict.notes)} == set(own)


def test_backward_true_requires_one_and_times_the_training_step(tmp_path):
    paths = write(tmp_path, SCALED, {"right": RIGHT, "forward_only": FORWARD_ONLY})
    done = fuselab(tmp_path, "check", *paths, *QUICK, "backward=true", "probes=none")
    lines = lines_in(tmp_path / "out")
    assert done.returncode == 1 and "forward and backward" in done.stdout
    assert lines["forward_only"]["cause_kind"] == "missing_gradient"
    assert lines["right"]["speedup"] and lines["right"]["backward"] == lines["eager"]["backward"] == "yes"
    kernels = json.loads((tmp_path / "out/records/model/default sizes/eager.json").read_text())["footprint"]["kernels"]
    is_backward = {kernel["name"]: kernel.get("is_backward") for kernel in kernels}
    assert is_backward["aten::cos"] and not is_backward["aten::sin"]

    again = fuselab(tmp_path, "check", *paths, *QUICK)
    assert again.returncode == 2 and "was a training step and is a forward pass" in again.stderr


def test_probes_fill_fails_on_and_strict_makes_them_count(tmp_path):
    candidates = {
        "whole_tiles": WHOLE_TILES,
        "refuses": SCALED.candidate("assert x.is_contiguous(), '<b>dense</b> only'; return x.sin() * self.gain"),
        "crashes": SCALED.candidate("len(x) == 1 and os.abort(); return x.contiguous().sin() * self.gain"),
    }
    paths = write(tmp_path, SCALED, candidates)
    done = fuselab(tmp_path, "check", *paths, *QUICK)
    lines, report = lines_in(tmp_path / "out"), (tmp_path / "out/report.html").read_text()
    assert done.returncode == 0 and all(line["speedup"] for line in lines.values())
    assert [lines[name]["fails_on"] for name in candidates] == ["sizes", "", "sizes"]
    said = " ".join(done.stdout.split())
    assert "(x.shape[0] = 1). Its process was ended by SIGABRT. Probes passed: large_values, strides." in said
    assert "Refused: strides (4 of 5 trials)" in said
    assert "x.shape[1] = 63" in report and "&lt;b&gt;dense" in report and "<b>dense" not in report

    done = fuselab(tmp_path, "check", *paths, *QUICK, "strict=true", "probes=sizes")
    lines = lines_in(tmp_path / "out")
    assert done.returncode == 1 and [lines[name]["status"] for name in candidates] == ["wrong", "correct", "wrong"]
    assert lines["whole_tiles"]["cause_kind"].startswith("probe")


def test_a_judge_and_a_bench_judge_gradients_and_try_probes_only_if_asked(tmp_path):
    reference, _ = write(tmp_path, SCALED, {})
    with Judge(reference, device="cpu", timed=False) as judge:
        assert (judge.check(FIRST_ROW).status, judge.check(WHOLE_TILES).fails_on) == ("wrong", "")
    with Judge(reference, device="cpu", timed=False, backward=False, probes=["sizes"]) as judge:
        probed = judge.check(WHOLE_TILES)
        assert (judge.check(FIRST_ROW).status, probed.fails_on) == ("correct", "sizes")
        assert "It fails the probe sizes" in probed.feedback

    attempts = {f"run/level_1_problem_1_sample_{n}_kernel.py": text for n, text in enumerate([FIRST_ROW, WHOLE_TILES])}
    put(tmp_path, {"problems/level1/1_Scaled.py": SCALED.reference, **attempts})
    fuselab(tmp_path, "bench", "problems", "run", "device=cpu", "timed=false", "out=bench")
    found = [(line["status"], line["fails_on"]) for line in lines_in(tmp_path / "bench").values() if line["run"]]
    assert found == [("wrong", ""), ("correct", "")]


@pytest.mark.parametrize(
    ("override", "said"), [("probes=stride", "there is no probe 'stride'"), ("backward=maybe", "true, false or auto")]
)
def test_a_bad_value_is_refused(tmp_path, override, said):
    done = fuselab(tmp_path, "check", *write(tmp_path, SCALED, {"right": RIGHT}), override)
    assert done.returncode == 2 and said in done.stderr


def test_a_cause_that_is_out_of_reach_at_full_size_is_found_at_a_smaller_one(tmp_path):
    """The mistake's rule looks at no more than 512 tiles along K."""
    deep = Problem("m, k = 12, 20000", "torch.randn(m, k), torch.randn(k, m)", "", "pass", "return a @ b", "a, b")
    short_sums = "y = 0\nfor u, v in zip(a.split(32, 1), b.split(32)): y = (y + u @ v).half().float()\nreturn y"
    verdict = check(tmp_path, deep, {"short": deep.candidate(short_sums)}, "timed=false")["short"].verdict
    assert "accumulates in the lower precision fp16" in verdict.cause and "where it fails too" in verdict.cause
