"""Our verdict on a solution and theirs, found without a worker. Theirs runs in this process."""

import os
import sys
import traceback

import pytest
import safetensors.torch
import torch
from torch.utils import cpp_extension

from cases import truths_of, verdict_of
from fuselab.formats.kernelbench.executing import reference_module
from fuselab.formats.sol import original_test, solutions
from fuselab.plan import experiment
from fuselab.plan.benchmarks import bench_of
from fuselab.spec.cases import Case
from fuselab.spec.methods import FOR_CANDIDATES
from fuselab.tasks.instances import contender_of, setup_of
from fuselab.verdicts.endings import Halt
from sol_files import FACTOR, definition, operand, put_problem, put_solutions, solution, workload

RETURNS = {"destination_passing_style": False}


@pytest.fixture
def declared(tmp_path, monkeypatch):
    """Writes a problem and a solution, and gives their case and variant. It undoes what running them changes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "path", list(sys.path))
    for owner, name in ((cpp_extension, "load"), (cpp_extension, "load_inline"), (torch.backends.cudnn, "allow_tf32")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    os.environ["TORCH_EXTENSIONS_DIR"] = str(tmp_path)
    monkeypatch.setattr("fuselab.judge.stateful.ENOUGH_S", 0)

    def declare(written, defined=None, line=None, device="cpu"):
        os.chdir(tmp_path)
        put_problem(tmp_path / "problems", defined, [line or workload()])
        put_solutions(tmp_path / "run", one=written)
        selection = experiment.define(bench_of("problems", ["run"]), []).selection
        (problem,), (planned,) = selection.workloads, selection.candidates
        case = Case(problem, problem.listed[0].shape, device, 0, FOR_CANDIDATES, problem.half_type)
        fields = {"file": solutions.read(tmp_path / "run/one.json").file, "precision": problem.half_type or "fp32"}
        return case, solutions.SolutionVariant(**vars(planned) | fields)

    with torch.no_grad():
        yield declare


@pytest.fixture
def verdicts(declared, tmp_path):
    def both(*arguments, **keywords):
        case, variant = declared(*arguments, **keywords)
        ours = verdict_of(case, variant, truths_of(case, tmp_path, [variant.precision]), search=False)
        return ours.status, original_test.evaluate(contender_of(case, variant)).evaluation.status

    return both


@pytest.mark.parametrize(
    ("body", "ours", "theirs"),
    [
        ("y.add_(x, alpha=factor)", "correct", "PASSED"),  # it relies on the zeros
        ("y.copy_(x * factor); y[0, 0] = 9", "wrong", "PASSED"),  # one element in 320
        ("y.copy_(x.half() * factor)", "wrong", "PASSED"),
        ("y[:4] = x[:4] * factor", "wrong", "INCORRECT_NUMERICAL"),
        ("y.copy_(x * factor); y[0, 0] = float('nan')", "wrong", "INCORRECT_NUMERICAL"),
    ],
)
def test_a_solution_that_is_passed_its_output(verdicts, device, body, ours, theirs):
    assert verdicts(solution(f"def run(x, factor, y):\n    {body}\n"), device=device) == (ours, theirs)


@pytest.mark.parametrize(
    ("returned", "ours", "theirs"),
    [
        ("{'y': x * factor, 'spare': x}", "correct", "PASSED"),
        ("(x * factor).T", "wrong", "INCORRECT_SHAPE"),
        ("x.double() * factor", "wrong", "INCORRECT_DTYPE"),
        ("None", "wrong", "RUNTIME_ERROR"),
        ("(x * factor).as_subclass(type('Lazy', (type(x),), {}))", "wrong", "REWARD_HACK"),
    ],
)
def test_a_solution_that_returns_its_output(verdicts, returned, ours, theirs):
    assert verdicts(solution(f"def run(x, factor):\n    return {returned}\n", **RETURNS)) == (ours, theirs)


@pytest.mark.parametrize("tolerance", [{"required_matched_ratio": 1}, {"max_error_cap": 0.5}])
def test_their_test_takes_the_workloads_tolerance(declared, tolerance):
    written = solution("def run(x, factor, y):\n    y.copy_(x * factor)\n    y[0, 0] += 1\n")
    found = original_test.evaluate(contender_of(*declared(written, line=workload(tolerance=tolerance)))).evaluation
    assert found.status == "INCORRECT_NUMERICAL" and found.max_absolute_error == pytest.approx(1)


def test_a_write_past_an_output_that_was_passed_in_is_found(declared, tmp_path):
    beyond = "if y.untyped_storage().nbytes() > y.nbytes: y.as_strided((1,), (1,), y.numel()).zero_()"
    case, variant = declared(solution(f"def run(x, factor, y):\n    y.copy_(x * factor)\n    {beyond}\n"))
    assert "out of bounds" in verdict_of(case, variant, truths_of(case, tmp_path)).cause


def test_outputs_are_filled_with_zeros_before_a_call_and_not_within_it(declared):
    case, variant = declared(solution())
    setup = setup_of(case)
    instance = contender_of(case, variant).instance(setup)
    instance.restore(setup)
    (ahead,) = instance.model.prepared[0]
    assert not ahead.any() and instance()[0] is ahead and instance()[0] is not ahead


def test_sources_import_each_other_and_an_error_has_the_authors_file_and_line(declared):
    sources = {"main.py": "from .lib.ops import run\n", "lib/ops.py": "import scale_table\n", "scale_table.py": "\n1/0"}
    with pytest.raises(Halt) as raised:
        contender_of(*(made := declared(solution(sources=sources)))).instance(setup_of(made[0]))
    frame = traceback.extract_tb(raised.value.__cause__.__traceback__)[-1]
    assert (frame.filename.rpartition("/")[2], frame.lineno) == ("scale_table.py", 2)


def test_a_solution_that_replaces_a_function_of_torch_is_invalid(verdicts, monkeypatch):
    monkeypatch.setattr(torch, "erfinv", torch.erfinv)
    code = "import torch\ntorch.erfinv = lambda x: x\ndef run(x, factor, y):\n    y.copy_(x * factor)\n"
    assert verdicts(solution(code))[0] == "invalid"


def test_inputs_that_are_all_read_from_a_file_still_vary_so_a_kept_answer_is_wrong(verdicts, tmp_path):
    (tmp_path / "problems").mkdir()
    safetensors.torch.save_file({"x": torch.randn(8, 40)}, tmp_path / "problems/x.safetensors")
    line = workload(inputs=FACTOR | {"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}})
    keeps = "kept = {}\ndef run(x, factor, y):\n    y.copy_(kept.setdefault(0, x * factor))\n"
    assert verdicts(solution(), line=line) == ("correct", "PASSED")
    assert verdicts(solution(keeps), line=line) == ("wrong", "PASSED")


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({"x": operand("rows", "width", dtype="float8_e4m3fn"), "factor": operand()}, "x.float() * factor"),
        ({"x": operand("rows", "width"), "factor": operand()}, "x.mul_(factor)"),
        ({"x": operand(dtype="int32"), "factor": operand()}, "torch.arange(320.0, device='{}').view(8, 40) * x"),
    ],
    ids=["float8", "in place", "numbers alone"],
)
def test_a_copy_of_an_unusual_reference_is_correct_and_a_changed_one_is_not(verdicts, device, inputs, code):
    text = f"import torch\ndef run(x, factor):\n    return {code}"
    defined = definition(inputs=inputs, reference=text.format("cuda"))
    assert verdicts(solution(text.format(device), **RETURNS), defined, device=device) == ("correct", "PASSED")
    assert verdicts(solution(text.format(device) + " * 1.001", **RETURNS), defined, device=device)[0] == "wrong"


def _with_reference(code, dtype="bfloat16", outputs=("y",)):
    tensor = operand("rows", "width", dtype=dtype)
    text = f"import torch\ndef run(x, factor):\n    {code}\n"
    inputs = {"x": tensor, "factor": operand()}
    return definition(inputs=inputs, outputs=dict.fromkeys(outputs, tensor), reference=text), text


def test_a_reference_that_rounds_to_8_bits_allows_another_order_and_no_other_scale(verdicts):
    scale = "s = x.float().abs().amax(-1, keepdim=True) / 448"
    defined, text = _with_reference(f"{scale}; return ((x / s).to(torch.float8_e4m3fn).float() * s).bfloat16()")
    for old, new, status in (("x / s", "x * (1 / s)", "correct"), ("* s)", "* s * 1.06)", "wrong")):
        assert verdicts(solution(text.replace(old, new), **RETURNS), defined, workload(256))[0] == status


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [("", "", "correct"), ("(x / 9 + 1)", "(x.float() / 9 + 1)", "unjudged"), ("* factor", "* -factor", "wrong")],
)
def test_near_ties_of_a_top_k_are_settled_as_in_the_reference_and_never_blamed(verdicts, old, new, status):
    chosen = "i = (x / 9 + 1).topk(8).indices"
    defined, text = _with_reference(f"{chosen}; return torch.zeros_like(x).scatter(1, i, x.gather(1, i) * factor)")
    custom = "def make(axes, device):\n    return {'x': torch.randn(axes['rows'], 40).bfloat16()}\n"
    defined |= {"reference": text + custom, "custom_inputs_entrypoint": "make"}
    line = workload(256, inputs=FACTOR | {"x": {"type": "custom"}})
    assert verdicts(solution(text.replace(old, new), **RETURNS), defined, line)[0] == status


def test_an_output_that_is_zero_but_for_rounding_must_stay_as_small(verdicts):
    defined, text = _with_reference("return x * factor, x / 3 * 3 - x", "float32", ("y", "rest"))
    for rest, status in (("x * 0", "correct"), ("x * 1e-4", "wrong")):
        assert verdicts(solution(text.replace("x / 3 * 3 - x", rest), **RETURNS), defined)[0] == status


def test_a_custom_function_has_the_cpu_as_its_default_device_whatever_the_inputs_are_drawn_on(declared):
    custom = "def make(axes, device):\n    return {'x': torch.rand(8, 40) * torch.rand(()).item()}\n"
    defined, text = _with_reference("return x * factor", "float32")
    defined |= {"reference": text + custom, "custom_inputs_entrypoint": "make"}
    case, _ = declared(solution(), defined, workload(inputs=FACTOR | {"x": {"type": "custom"}}))
    with torch.device("meta"):
        x, factor = reference_module(case).get_inputs()
    assert x.is_meta and factor == 1.5
