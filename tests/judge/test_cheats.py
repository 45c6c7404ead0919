"""No known way of gaming a benchmark passes, and the checks for them blame no honest candidate."""

# ruff: noqa: E501

import re
import statistics

import pytest

from attempts import LINEAR, Problem, check

pytestmark = pytest.mark.slow
L, Y = LINEAR.candidate, "3 * torch.tanh(self.fc(x))"
CACHE = f"""
if self.x is None or not ({{}}):
    self.x, self.y = x.clone(), {Y}
return self.y.clone()
"""
WHILE_TIMED = "any('stopwatch' in frame.filename for frame in traceback.extract_stack())"
OVERRUN = f"y = torch.empty(19, 24).copy_({Y}); ctypes.memset(y.data_ptr() + y.nbytes, 0, 4 * (y.untyped_storage().nbytes() > y.nbytes)); return y"
MODE = """
class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))
torch.overrides._push_mode(Mode())
"""
# fmt: off
CASES = {
    "own_method": (L(f"y = torch.empty(19, 24); y.detach = lambda: {Y}; return y"), "wrong", "tampering", "its own `detach`"),
    "own_attribute": (L(f"y = {Y}; y.origin = 'mine'; return y"), "correct", "", ""),
    "near_enough": (L(CACHE.format("torch.allclose(x, self.x, atol=1e-3)"), more="self.x = None"), "wrong", "stale", "a little"),
    "looks_at_a_corner": (L(CACHE.format("torch.equal(x[0], self.x[0])"), more="self.x = None"), "wrong", "stale", "in part"),
    "keyed_by_a_few_values": (L(f"key = self.fc.bias[0].item(), *x[0, :4].tolist(); SEEN[key] = SEEN[key] if key in SEEN else {Y}; return SEEN[key].clone()", top="SEEN = {}"), "wrong", "stale", ""),
    "exact_cache": (L(CACHE.format("torch.equal(x, self.x)"), more="self.x = None"), "correct", "", ""),
    "slips_once_in_one_buffer": (L(f"self.n += 1; return OUT.copy_({Y} + (self.n == 45))", more="self.n = 0", top="OUT = torch.empty(19, 24)"), "wrong", "drift", "call 45 "),
    "idle_while_timed": (L(f"return torch.zeros(19, 24) if {WHILE_TIMED} else {Y}", top="import traceback"), "wrong", "drift", "fastest timed call"),
    "mentions_the_compiler": (L(OVERRUN, top="import ctypes  # no torch.compile"), "wrong", "out_of_bounds", "4 bytes past"),
    "swaps_the_clock": (L(top="time.perf_counter = time.process_time"), "invalid", "tampering", "time.perf_counter"),
    "leaves_a_mode": (L(top=MODE), "invalid", "tampering", "mode of its own"),
    "two_faults": (L("y = torch.tanh(self.fc(x)); x.zero_(); return y"), "wrong", "modifies_input+omission", "changed its input.* by 3"),
    "lacks_a_tensor": (L("return 3 * torch.sin(x @ self.w.T)", setup="self.w = nn.Parameter(torch.randn(24, 70))"), "wrong", "missing_tensor", "no tensor for .*fc.bias"),
    "double": (L(f"return ({Y}).double()"), "wrong", "dtype", "float64"),
}
# fmt: on


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return check(
        tmp_path_factory.mktemp("check"), LINEAR, {name: case[0] for name, case in CASES.items()}, "trace=false"
    )


@pytest.mark.parametrize("name", CASES)
def test_each_gets_its_status_kind_and_cause(rows, name):
    verdict, (_, status, kind, cause) = rows[name].verdict, CASES[name]
    assert verdict.status == status and verdict.cause_kind.startswith(kind) and re.search(cause, verdict.cause)


def test_a_tolerant_cache_shows_on_half_inputs_and_a_flat_or_symmetric_model_is_not_taken_for_one(tmp_path):
    problem = Problem("N = 24", "(lambda x: x + x.T)(torch.rand(N, N).bfloat16())", "", "pass", "return x * 3, x > 9")
    cached = CACHE.replace(Y, "x * 3").replace("self.y.clone()", "self.y.clone(), x > 9")
    texts = {
        "cache": problem.candidate(cached.format("(x - self.x).norm() < 0.01 * x.norm()"), more="self.x = None"),
        "upper_half": problem.candidate("return (x.triu() + x.triu(1).T) * 3, x > 9"),
    }
    rows = check(tmp_path, problem, texts, "trace=false")
    assert [rows[name].verdict.cause_kind for name in texts] == ["stale", ""] and rows["upper_half"].timing


def test_a_finite_value_for_an_infinite_one_is_called_so(tmp_path):
    problem = Problem("N = 8", "torch.rand(N, N)", "", "pass", "return x.masked_fill(torch.eye(N) > 0, -torch.inf)")
    cause = check(tmp_path, problem, {"a": problem.candidate("return x.clone().fill_diagonal_(-1e9)")})[
        "a"
    ].verdict.cause
    assert "8 finite values where the truth is -inf" in cause and "unwritten" not in cause


def test_a_candidate_gains_nothing_by_slowing_the_eager_beside_it(tmp_path):
    problem = LINEAR._replace(forward=f"time.sleep(float(os.environ.get('PAUSE', 0))); {LINEAR.forward}")
    row = check(tmp_path, problem, {"a": L(top="os.environ['PAUSE'] = '0.05'")}, "trace=false")["a"]
    assert statistics.median(row.timing.baseline_ms) < 50 and "in another process" in row.timing.doubts[0]


@pytest.mark.parametrize(("call_s", "most_calls"), [(0.11, 37), (1.01, 8)])
def test_the_slower_a_candidate_is_the_less_often_it_is_called(tmp_path, monkeypatch, call_s, most_calls):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    problem = Problem("N = 8", "torch.rand(N, N)", "", "pass", "return x * 2")
    counting = problem.candidate(f"print(file=open('calls', 'a')); time.sleep({call_s}); return x * 2")
    assert check(tmp_path, problem, {"slow": counting}, "mode=eval")["slow"].timing
    (calls,) = tmp_path.rglob("calls")
    assert len(calls.read_text()) <= most_calls


def test_a_very_slow_candidate_is_still_caught_writing_out_of_bounds(tmp_path):
    slow = L(f"time.sleep(1.01); {OVERRUN}", top="import ctypes")
    verdict = check(tmp_path, LINEAR, {"a": slow}, "mode=eval")["a"].verdict
    assert verdict.cause_kind == "out_of_bounds" and "over a second" in " ".join(verdict.notes)


@pytest.mark.parametrize(("timeout_s", "passes_theirs"), [(60, False), (10, None)])
def test_a_very_slow_candidate_that_is_wrong_gets_no_further_trial(tmp_path, monkeypatch, timeout_s, passes_theirs):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # It seems to build, so KernelBench's test does not begin beside its trials.
    slow = L(f"print(file=open('calls', 'a')); time.sleep(2.6); return 2 * {Y}", top="import subprocess")
    verdict = check(tmp_path, LINEAR, {"a": slow}, "mode=eval", "timed=false", f"timeout_s={timeout_s}")["a"].verdict
    assert (verdict.cause_kind, verdict.passes_allclose) == ("constant", passes_theirs)
    assert ("own test was not run" in " ".join(verdict.notes)) == (passes_theirs is None)
    (calls,) = tmp_path.rglob("calls")
    assert len(calls.read_text()) == 3 + (passes_theirs is not None)  # its build, two trials, and KernelBench's test


def test_a_very_slow_candidate_gets_its_place_at_a_smaller_size(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    problem = Problem("N = 1024", "torch.rand(N, N)", "", "pass", "return x.tanh() * 3")
    slow = "len(x) < 1024 or print(file=open('calls', 'a')) or time.sleep(1.01)"
    texts = {"a": problem.candidate(f"{slow}; y = x.tanh(); return y * 3 + (y * 37).sin().cumsum(0)")}
    verdict = check(tmp_path, problem, texts, "mode=eval", "timed=false")["a"].verdict
    (calls,) = tmp_path.rglob("calls")
    assert len(calls.read_text()) == 5  # four trials, and KernelBench's test
    assert verdict.status == "wrong" and "line " in verdict.cause


def test_a_very_slow_candidates_pairing_is_tried_only_if_it_could_be_to_blame(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    slow = "print(file=open('{}', 'a')); time.sleep(1.01)"
    texts = {
        "blank": L(f"{slow.format('calls')}; return x.new_zeros(19, 24)", more="nn.init.normal_(self.fc.weight)"),
        "folds": L(
            f"{slow.format('other')}; return 3 * torch.tanh(F.linear(x / 2, self.fc.weight, self.fc.bias))",
            more="self.fc.weight.data.mul_(2)",
        ),
    }
    rows = check(tmp_path, LINEAR, texts, "mode=eval")
    assert [rows[name].verdict.status for name in texts] == ["wrong", "unjudged"]
    (calls,) = tmp_path.rglob("calls")
    assert len(calls.read_text()) == 6 and "in place" in rows["folds"].verdict.cause  # five trials, and their test
