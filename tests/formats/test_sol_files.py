"""Reading definitions, workloads and solutions, without running them."""

import json

import pytest
import safetensors.torch
import torch

from attempts import put
from fuselab.formats.sol import axes, solutions, suite
from fuselab.formats.sol.distributions import distribution_of
from fuselab.formats.sol.schema import Operand
from fuselab.plan import experiment
from fuselab.plan.benchmarks import bench_of
from fuselab.spec.errors import UsageError
from fuselab.store.records import Machine, ProblemNumber
from sol_files import FACTOR, SCALE_INTO, definition, lines, operand, put_problem, put_solutions, solution, workload

CUDA = {"sources": {"k.cu": "//"}, "languages": ["cuda_cpp"], "entry_point": "k.cu::run"}


@pytest.fixture(autouse=True)
def one_problem(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put_problem(tmp_path / "problems/L2/007_scale", workloads=[workload(8), workload(2), workload(30)])
    put_solutions(tmp_path / "run", first=solution())


def selected(*overrides):
    return experiment.define(bench_of("problems", ["run"]), overrides).selection


@pytest.mark.parametrize(("text", "value"), [("(a + 2 * b - 1) // 2 + 1", 10), ("a / 4", 3), ("-b % 5 + 2 ** b", 17)])
def test_an_axis_is_arithmetic(text, value):
    assert axes.value_of(text, {"a": 12, "b": 4}) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('made', 'w')", "may have only names"),
        ("a.real", "may have only names"),
        ("9 ** 9 ** 9", "out of range"),
        ("a // 0", "divides by zero"),
        ("a / 5", "no size"),
        ("c", "uses c"),
        ("a +", "no expression"),
    ],
)
def test_any_other_axis_is_refused_and_not_run(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        axes.value_of(text, {"a": 12})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": {"x": operand("rows", dtype="half"), "factor": operand()}}, "at inputs.x.dtype"),
        ({"outputs": {"y": operand("depth")}}, "at outputs.y.shape: there is no axis 'depth'"),
        ({"axes": {"rows": {"type": "const"}}}, "at axes.rows: value is required"),
        ({"reference": "def run(x):\n    return x"}, "at reference: run takes 1 arguments"),
        ({"reference": "\ndef run(:"}, "at reference: line 2 is not Python"),
        ({"custom_inputs_entrypoint": "make"}, "at custom_inputs_entrypoint"),
    ],
)
def test_a_broken_definition_is_named_with_its_field_and_the_rest_goes_on(tmp_path, changes, message):
    put_problem(tmp_path / "problems/other", definition(name="other", **changes))
    found = suite.read("problems", ["run"])
    (sentence,) = found.left_out
    assert "other/definition.json" in sentence and message in sentence and len(found.attempts) == 1


def test_a_broken_workload_is_named_with_its_line_and_the_others_keep_their_numbers(tmp_path):
    custom = workload(inputs={"x": {"type": "custom"}})
    text = lines([workload(axes={}), workload(-1), custom]) + "\n{\n" + lines([workload(5)])
    put(tmp_path / "problems/L2/007_scale", {"workload.jsonl": text})
    found = suite.read("problems", ["run"])
    wanted = ["1 breaks the schema at axes.rows", "2 breaks the schema at axes.rows", "3 breaks the schema at inputs.x"]
    for sentence, part in zip(found.left_out, [*wanted, "5 is not JSON"], strict=True):
        assert f"workload.jsonl: line {part}" in sentence
    assert list(found.problems[0].workloads) == [5]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (solution(sources={"main.py": "#", "../up.py": "#"}), "at sources.1.path"),
        (solution(sources={"main.py": "#", "/tmp/up.py": "#"}), "at sources.1.path"),
        (solution(sources={"main.py": "#", "main.py/inner.py": "#"}), "at sources.0.path"),
        (solution(sources={"main.py": None}), "at sources.0.content"),
        (solution(sources={"main.py": "#", "link.py": None}), "leaves the solution's folder"),
        (solution(entry_point="other.py::run"), "at spec.entry_point"),
        (solution(entry_point="run"), "at spec.entry_point"),
        (solution(languages=["rust"]), "at spec.languages.0"),
        (solution(languages=["triton", "cuda_cpp"]), "may not mix"),
    ],
)
def test_a_broken_solution_has_its_file_and_field_as_its_flaw(tmp_path, broken, message):
    put(tmp_path, {"secret.py": "key = 1"})
    (tmp_path / "run/link.py").symlink_to(tmp_path / "secret.py")
    put_solutions(tmp_path / "run", broken=broken)
    flawed, sound = selected().candidates
    assert flawed.file.flaw.startswith("broken.json") and message in flawed.file.flaw and not sound.file.flaw


def test_files_with_a_bom_and_crlf_are_the_same_files(tmp_path):
    def checksums():
        selection = selected()
        return selection.workloads[0].file.checksum, selection.candidates[0].file.checksum

    clean = checksums()
    put_solutions(tmp_path / "run", first=solution(sources={"main.py": None}))
    put(tmp_path / "run", {"main.py": SCALE_INTO})
    for path in tmp_path.rglob("*.*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert checksums() == clean


@pytest.mark.parametrize(
    ("choice", "numbers"),
    [("*", [2, 1, 3]), ("smallest", [2]), ("[largest,1]", [1, 3]), ("2-3", [2, 3]), ("rows-8", [1])],
)
def test_workloads_are_chosen_by_size_number_or_uuid(choice, numbers):
    (problem,) = selected(f"workloads={choice}").workloads
    assert [listed.number for listed in problem.listed] == numbers


def test_problems_are_numbered_by_their_folders_and_chosen_by_number_name_or_path(tmp_path):
    put_problem(tmp_path / "problems/misc/other", definition(name="../other"))
    put_solutions(tmp_path / "run", second=solution(of="../other"))
    assert selected().bench.problems == {"-other": (1, 1), "scale": (2, 7)}
    for choice in ("7", "sca*", "L2/*"):
        assert list(selected(f"problems={choice}").bench.problems) == ["scale"]
    again = suite.read("problems", ["run"], recorded_numbers={"gone": ProblemNumber(1, 1)})
    assert again.problems[0].number == 2


@pytest.mark.parametrize(
    "override", ["workloads=9", "problems=none", "shrink=true", "precision=bf16", "probes=all", "batch=4"]
)
def test_an_override_that_chooses_nothing_or_changes_a_definition_is_refused(override):
    with pytest.raises(UsageError, match=override.partition("=")[0].rstrip("s")):
        selected(override)


@pytest.mark.parametrize(
    ("path", "key", "reason"),
    [
        ("data/set/blob/x.safetensors", "x", None),
        ("blob/x.safetensors", "short", "has short as F32 [3], where the definition has F32 [8, 40]"),
        ("blob/x.safetensors", "z", "has no tensor z"),
        ("blob/absent.safetensors", "x", "was not found"),
        ("blob/link.safetensors", "x", "outside the data set"),
        ("{home}/outside.safetensors", "x", "outside the data set"),
        ("blob/pointer.safetensors", "x", "git lfs pull"),
    ],
)
def test_a_safetensors_input_must_fit_and_lie_in_the_data_set(tmp_path, path, key, reason):
    blob = tmp_path / "problems/blob"
    put(blob, {"pointer.safetensors": "version https://git-lfs.github.com/spec/v1"})
    for file in (blob / "x.safetensors", tmp_path / "outside.safetensors"):
        safetensors.torch.save_file({"x": torch.rand(8, 40), "short": torch.rand(3)}, file)
    (blob / "link.safetensors").symlink_to(tmp_path / "outside.safetensors")
    stored = {"type": "safetensors", "path": path.format(home=tmp_path), "tensor_key": key}
    put_problem(tmp_path / "problems/L2/007_scale", workloads=[workload(inputs=FACTOR | {"x": stored})])
    (problem,) = selected().workloads
    ending = problem.listed[0].ending
    if reason:
        assert reason in ending.reason and ending.machine_fault and not problem.file.data
    else:
        assert not ending and problem.file.data == (str(blob / "x.safetensors"),)


def test_a_problem_in_a_four_bit_type_is_skipped(tmp_path):
    inputs = {"x": operand("rows", dtype="float4_e2m1fn_x2"), "factor": operand()}
    put_problem(tmp_path / "problems/L2/007_scale", definition(inputs=inputs))
    ending = selected().workloads[0].listed[0].ending
    assert ending.status == "skipped" and "float4_e2m1fn_x2" in ending.reason


@pytest.mark.parametrize(
    ("written", "capability", "reason"),
    [
        (solution(), None, None),
        (solution(**CUDA), None, "cuda_cpp needs an NVIDIA GPU"),
        (solution(**CUDA), 90, "only for B200, and this GPU is sm_90"),
        (solution(**CUDA), 100, None),
        (solution(**CUDA, target_hardware=["B200", "LOCAL"]), 90, None),
        (solution(**CUDA, language="cuda"), 100, "binding is tvm-ffi"),
        (solution(**CUDA, dependencies=["cutlass"]), 100, "set CUTLASS_DIR"),
        (solution("import not_here", dependencies=["not-here >= 1", "CUDA"]), 90, "module not_here"),
    ],
)
def test_what_a_machine_lacks_for_a_solution_is_named(tmp_path, monkeypatch, written, capability, reason):
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path))
    put(tmp_path, {"one.json": json.dumps(written)})
    machine = Machine.model_construct(capability=capability, versions={"c++": "12", "nvcc": "13"})
    ending = solutions.read(tmp_path / "one.json").needs.unmet_by(machine)
    assert (ending.status == "skipped" and reason in ending.reason) if reason else ending is None


@pytest.mark.parametrize(
    ("name", "shape", "distribution"),
    [
        ("q_proj_weight", (4, 8), "weight"),
        ("weight", (4,), "plain"),
        ("norm1_weight", (4,), "norm weight"),
        ("attention_mask", (2, 4, 4), "causal mask"),
        ("attention_mask", (2, 4), "binary mask"),
        ("q_rstd", (4,), "positive"),
        ("routing_weights", (4, 2), "probabilities"),
    ],
)
def test_only_sol_execbench_draws_an_input_by_its_name(name, shape, distribution):
    declared = Operand(shape=list(map(str, shape)), dtype="bfloat16")
    assert distribution_of("SOL-ExecBench", name, declared, shape) == distribution
    assert distribution_of("flashinfer-bench", name, declared, shape) == "plain"


def test_a_run_may_hold_its_problems_and_an_output_folder(tmp_path):
    put(tmp_path, {"sweeps/old/sweep.json": "{}", "sweeps/old/records/a/b/c.json": "{}", "run/notes.json": "[]"})
    found = suite.read("problems", ["."])
    (sentence,) = found.left_out
    assert [attempt.file for attempt in found.attempts] == ["run/first.json"] and "notes.json" in sentence
