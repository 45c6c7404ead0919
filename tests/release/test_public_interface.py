"""What releases 7f1ae41 and 9b4e10f offer to programs. A later one may add to these lists, and never changes them."""

import inspect
import json
from fnmatch import fnmatch
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd
import pytest
import torch

import fuselab.nn  # noqa: F401  (it registers the operators)
from attempts import LINEAR, put, write
from fuselab import Judge, cli

COMMANDS = {
    "sweep": "[-m] [OVERRIDE ...]",
    "check": "REFERENCE.py CANDIDATE [OVERRIDE ...]",
    "bench": "[-m] [--json] PROBLEMS RUN [OVERRIDE ...]",
    "repeat": "DIR [OVERRIDE ...]",
    "compare": "OLD NEW [OVERRIDE ...]",
    "report": "DIR",
    "profile": "DIR [OVERRIDE ...]",
    "log": "DIR [OVERRIDE ...]",
    "ui": "[OVERRIDE ...]",
}
COLUMNS = """workload variant device batch in_features out_features family precision status cause rel_error
max_abs_error latency_ms latency_low_ms latency_high_ms speedup launch_ms peak_memory_bytes samples throttled notes
shape meets kernelbench own_kernel cause_kind run level problem sample sustained_ms sustained_clock_mhz
sustained_power_w disturbed"""
SCORES = """run level problems samples correct fast_0 fast_1 fast_2 pass_at_1 geomean_speedup kernelbench_fast_0
not_judged"""
VARIANTS = """eager compiled compiled_autotuned eager_tf32 eager_bf16 separate separate_strided separate_few_blocks
separate_atomic fused manual_naive_unfused manual_naive manual_coalesced manual_tiled manual_registers
manual_registers_unfused tuned tuned_triton faulty_no_scale faulty_no_affine faulty_one_pass_variance
faulty_mixed_features faulty_uneven_tree faulty_unsized_shared faulty_weight_layout faulty_no_residual
faulty_late_residual"""
SWEEP_OVERRIDES = {
    "workloads": ["sigmoid_residual", "scale_batchnorm"],
    "variants": ["eager"],
    "batch": [2],
    "in_features": [3],
    "out_features": [4],
    "shapes.cpu": ["1x2x3"],
    "shapes.cuda": ["4x5x6"],
    "autotune_shapes": ["7x8x9"],
    "sustained_shapes": ["7x8x9"],
    "own_sizes": False,
    "timed": True,
    "device": "cpu",
    "seed": 5,
    "timeout_s": 70,
    "build_timeout_s": 800,
    "trace": False,
    "timing.precision": 0.01,
    "timing.budget_s": 0.02,
    "timing.max_call_s": 3,
}
SCHEMAS = [
    "fuselab::linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    "fuselab::linear_sigmoid_residual(Tensor x, Tensor weight, Tensor? bias, float factor) -> Tensor",
    "fuselab::linear_scale_batchnorm(Tensor x, Tensor weight, Tensor? bias, Tensor scale, Tensor gamma, Tensor beta, "
    "Tensor(a6!) running_mean, Tensor(a7!) running_var, Tensor(a8!) batches, float momentum, float eps, bool training)"
    " -> Tensor",
]
SIGMOID = "in_features out_features scaling_factor=2.0", "gemm.weight gemm.bias"
BATCHNORM = (
    "in_features out_features",
    "scale gemm.weight gemm.bias bn.weight bn.bias bn.running_mean bn.running_var bn.num_batches_tracked",
)
LAYERS = {
    "Linear": ("in_features out_features bias=True device=None dtype=None", "weight bias"),
    "LinearSigmoidResidual": SIGMOID,
    "LinearScaleBatchNorm": BATCHNORM,
}
CLASSES = {f"fuselab.{module}:{name}": known for module in ("nn", "nn.layers") for name, known in LAYERS.items()}
CLASSES |= {"fuselab.models:SigmoidResidual": SIGMOID, "fuselab.models:ScaleBatchNorm": BATCHNORM}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recorded(folder):
    return pd.json_normalize(json.loads(Path(folder, "sweep.json").read_text())["config"]).iloc[0]


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_their_arguments(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    usage = " ".join(capsys.readouterr().out.partition("\n\n")[0].split())
    assert fnmatch(usage, "*".join(["", command, *COMMANDS[command].replace("[", "[[]").split(), ""]))


def test_a_sweeps_overrides_and_columns_and_exit_status_0():
    texts = [f"{key}={json.dumps(value, separators=',:')}" for key, value in SWEEP_OVERRIDES.items()]
    elsewhere = ["out=out", "tracking.uri=sqlite:///other.db", "tracking.experiment=mine", "tracking.port=5009"]
    elsewhere.append("cache_gib=30")
    assert cli.main(["sweep", "experiment=smoke", *texts, *elsewhere]) == 0
    assert recorded("out")[list(SWEEP_OVERRIDES)].to_dict() == SWEEP_OVERRIDES
    assert Path("other.db").exists() and ":5009/" in Path("out/report.html").read_text()
    table = pd.read_csv("out/results.csv")
    assert list(table.columns[: len(COLUMNS.split())]) == COLUMNS.split() and list(table["shape"]) == ["2x3x4"] * 2
    assert cli.main(["compare", "out", "out", "threshold=0.2"]) == 0


def test_a_checks_overrides_and_exit_status_1(tmp_path):
    files = write(tmp_path, LINEAR, {"prose": "No code here."})
    own = ["input_size=5", "sizes.hidden_size=6", "batch=7", "precision=bf16", "mode=eval", "mapping=[w:fc.weight.T]"]
    assert cli.main(["check", *files, *own, "variants=eager", "device=cpu", "trace=false", "out=out"]) == 1
    assert list(recorded("out")[["precision", "mode", "mapping"]]) == ["bf16", "eval", ["w:fc.weight.T"]]
    assert set(pd.read_csv("out/results.csv")["shape"]) == {"batch_size=7,hidden_size=6,input_size=5"}


def test_a_benchs_overrides_and_json_and_scores(tmp_path, capsys):
    put(tmp_path, {"level1/1_a.py": LINEAR.reference, "run/level_1_problem_1_sample_0_kernel.md": "No code here."})
    own = ["problems=[1-2,5]", "shrink=true", "timed=false", "variants=eager", "device=cpu", "out=out"]
    assert cli.main(["bench", "level1", "run", *own, "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert {"folder", "report", "rows", "scores", "left_out"} <= answer.keys()
    assert set(COLUMNS.split()) <= answer["rows"][0].keys()
    assert list(pd.read_csv("out/scores.csv").columns[: len(SCORES.split())]) == SCORES.split()
    assert Path("out/runs/run/eval_results.json").is_file()


def test_a_judges_keywords_and_the_fields_of_its_results(tmp_path):
    reference, attempts = write(tmp_path, LINEAR, {"no_factor": LINEAR.candidate("return torch.tanh(self.fc(x))")})
    with Judge(reference, device="cpu", batch=8, timing={"budget_s": 0.01}) as judge:
        right = judge.check(f"Here it is.\n```python\n{LINEAR.candidate()}```\n")
        wrong = judge.check(Path(attempts, "no_factor.py"))
    assert (right.status, right.cause_kind, right.cause) == ("correct", "", "") and right.speedup > 0
    assert (wrong.status, wrong.cause_kind, wrong.speedup) == ("wrong", "omission", None)
    assert wrong.cause and wrong.cause in wrong.feedback
    assert [row["batch"] for row in right.rows] == [8] and set(COLUMNS.split()) <= right.rows[0].keys()


@pytest.mark.parametrize(
    ("key", "names"), [("variants", VARIANTS), ("experiment", "smoke default headline full")], ids=["variants", "runs"]
)
def test_names_and_exit_status_2(key, names, capsys):
    assert cli.main(["sweep", f"{key}=unknown"]) == 2
    assert set(names.split()) <= set(capsys.readouterr().err.partition("The choices are ")[2].strip().split(", "))


def test_exit_status_130(monkeypatch):
    def ctrl_c(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "is_file", ctrl_c)
    assert cli.main(["report", "anywhere"]) == 130


@pytest.mark.parametrize("name", CLASSES)
def test_classes_take_the_same_arguments_and_have_the_same_state(name):
    kind, (arguments, state) = resolve_name(name), CLASSES[name]
    found = [p.name + f"={p.default}" * (p.default is not p.empty) for p in inspect.signature(kind).parameters.values()]
    assert found[: len(arguments.split())] == arguments.split() and list(kind(3, 2).state_dict()) == state.split()


@pytest.mark.parametrize("module", ["fuselab.nn", "fuselab.nn.layers"])
def test_accelerate_works_in_place(module):
    layer = torch.nn.Linear(3, 2)
    assert resolve_name(f"{module}:accelerate")(model=layer) is layer
    assert type(layer) is resolve_name(f"{module}:Linear")
    assert resolve_name(f"{module}:restore")(model=layer) is layer and type(layer) is torch.nn.Linear


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_operator_schemas(schema):
    assert str(getattr(torch.ops.fuselab, schema.partition("(")[0].removeprefix("fuselab::")).default._schema) == schema
