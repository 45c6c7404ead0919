"""Candidates judged through the workers, against references that are hard to judge by."""

import re
from pathlib import Path
from textwrap import indent

import pytest
from torch.utils import cpp_extension

from attempts import LINEAR, Problem, check
from fuselab.formats.kernelbench.original_test import DRAWS
from fuselab.report.feedback import feedback

L = LINEAR.candidate


def test_outputs_far_below_any_absolute_tolerance_are_still_judged(tmp_path):
    tiny = LINEAR._replace(forward="return self.fc(x) * 1e-9")
    rows = check(
        tmp_path,
        tiny,
        {"right": tiny.candidate("return self.fc(x) / 1e9"), "zero": tiny.candidate("return self.fc(x) * 0")},
    )
    assert [(row.verdict.status, row.verdict.passes_allclose) for row in (rows["right"], rows["zero"])] == [
        ("correct", True),
        ("wrong", True),
    ]


@pytest.mark.parametrize(
    ("forward", "mode", "status", "cause"),
    [
        ("return F.rrelu(self.fc(x), training=self.training)", "train", "unjudged", "is random.* mode=eval"),
        ("return F.rrelu(self.fc(x), training=self.training)", "eval", "correct", ""),
        (
            "z = self.fc(x).sum(1, True); return z - z.mean(1, True) + self.fc.bias",
            "train",
            "unjudged",
            "ignores its input",
        ),
        ("return self.fc(x) @ x", "train", "unjudged", "truth could not be computed"),
    ],
    ids=["random", "random in training only", "constant", "broken"],
)
def test_a_reference_that_cannot_tell_right_from_wrong_is_reported(tmp_path, forward, mode, status, cause):
    problem = LINEAR._replace(forward=forward)
    verdict = check(tmp_path, problem, {"same": problem.candidate()}, f"mode={mode}", "trace=false")["same"].verdict
    assert verdict.status == status and re.search(cause, verdict.cause)


def test_inputs_keep_their_structure_and_those_outside_the_models_domain_are_dropped(tmp_path):
    problem = Problem(
        "N = 16", "torch.rand(N, N).triu(), torch.randint(0, N, (N,))", "", "pass", "return x.sqrt()[rows]", "x, rows"
    )
    row = check(tmp_path, problem, {"upper": problem.candidate("return x.triu().sqrt()[rows]")}, "trace=false")["upper"]
    assert row.verdict.status == "correct" and "The signed input was dropped" in " ".join(row.verdict.notes)
    assert "offset" in {check.trial for check in row.verdict.checks}


def test_a_reference_that_carries_state_from_call_to_call_does_not_make_its_copy_drift(tmp_path):
    setup = "self.bn = nn.BatchNorm1d(input_size, momentum=None); self.hidden = torch.randn(input_size)"
    problem = LINEAR._replace(setup=setup, forward="y = self.bn(x) + self.hidden; self.hidden = y[0].tanh(); return y")
    rows = check(tmp_path, problem, {"same": problem.candidate()}, "trace=false")
    assert [row.verdict.cause for row in rows.values()] == ["", ""]


def test_a_candidates_flags_never_reach_the_baseline_beside_it(tmp_path):
    """Every call of either model logs who it is and whether TF32 is on. The timing is where the two alternate."""

    def logging(who, first=""):
        state = "torch.backends.cuda.matmul.fp32_precision == 'tf32'"
        return f"{first}print('{who}', {state}, file=open(r'{tmp_path}/' + str(os.getpid()), 'a')); {LINEAR.forward}"

    texts = {
        "at_import": L(logging("candidate"), top="torch.backends.cuda.matmul.allow_tf32 = True"),
        "in_forward": L(logging("candidate", "torch.backends.cuda.matmul.fp32_precision = 'tf32'; ")),
    }
    rows = check(tmp_path, LINEAR._replace(forward=logging("eager")), texts, "trace=false", "confine=false")
    logs = [text.splitlines() for text in map(Path.read_text, tmp_path.glob("[0-9]*")) if "candidate" in text]
    logs = [calls for calls in logs if len(calls) > 2 * DRAWS]  # not KernelBench's test, which shares the flags
    assert len(logs) == 2 and all(rows[name].timing for name in texts)
    fewest = min(len(rows[name].timing.samples_ms) for name in texts)
    for calls in logs:
        assert set(calls[-2 * fewest :]) == {"candidate True", "eager False"}
        assert "eager True" not in calls


@pytest.mark.slow
def test_it_is_said_when_a_candidate_ran_no_kernel_of_its_own(tmp_path):
    source = '#include <pybind11/pybind11.h>\nPYBIND11_MODULE(own, m) { m.def("three", [] { return 3; }); }'
    top = f"from {cpp_extension.__name__} import load_inline\n"
    top += f"own = load_inline('own', {source!r}, no_implicit_headers=True)"
    rows = check(
        tmp_path,
        LINEAR,
        {"calls": L("return torch.tanh(self.fc(x)) * own.three()", top=top), "builds_only": L(top=top)},
        "timeout_s=1",
    )
    assert (rows["calls"].own_kernel, rows["builds_only"].own_kernel) == (True, False)
    untimed = check(tmp_path, LINEAR, {}, "timed=false", "trace=false", f"out='{tmp_path}/untimed'")
    assert (untimed["calls"].own_kernel, untimed["builds_only"].own_kernel) == (True, False)


def test_a_build_that_fails_inside_a_try_is_recorded(tmp_path):
    load = f"{cpp_extension.__name__}.load_inline('own', 'int three() {{ return drei; }}', no_implicit_headers=True)"
    attempt = f"try:\n    {load}\nexcept Exception:\n    pass\n"
    imports = f"import functools, {cpp_extension.__name__}\n"
    lazily = f"@functools.cache\ndef build():\n{indent(attempt, '    ')}"
    texts = {
        "at_import": L(top=imports + attempt),
        "at_first_call": L(f"build(); {LINEAR.forward}", top=imports + lazily),
        "catches_another_error": L(top="try:\n    import not_installed\nexcept ImportError:\n    pass"),
    }
    rows = check(tmp_path, LINEAR, texts, "timed=false")
    assert {(rows[name].verdict.status, rows[name].own_kernel) for name in texts} == {("correct", False)}
    assert ["drei" in rows[name].verdict.caught_build for name in texts] == [True, True, False]
    assert "A build failed" in feedback(rows["at_import"], None)


def test_a_cuda_build_with_no_gpu_in_sight_and_a_dangling_link_are_skipped(tmp_path):
    (tmp_path / "attempts").mkdir()
    (tmp_path / "attempts/dangling.py").symlink_to(tmp_path / "nowhere.py")
    # What load_inline does first for CUDA code, where torch has CUDA and finds nvcc.
    top = f"import {cpp_extension.__name__} as builder\nos.environ.pop('TORCH_CUDA_ARCH_LIST', None)\n"
    rows = check(tmp_path, LINEAR, {"cuda": L(top=f"{top}builder._get_cuda_arch_flags()")}, "timed=false")
    cuda, dangling = rows["cuda"].verdict, rows["dangling"].verdict
    assert (cuda.status, cuda.passes_allclose) == ("skipped", None) and "device=cuda" in cuda.cause
    assert (dangling.status, dangling.machine_fault) == ("skipped", True) and "Dangling" in dangling.cause
