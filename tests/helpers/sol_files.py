"""Writes definitions, workloads and solutions."""

import json
from pathlib import Path

from attempts import put

EXAMPLE = Path(__file__).parents[2] / "examples/sol"
SCALE = "def run(x, factor):\n    return x * factor\n"
SCALE_INTO = "import torch\n\n\ndef run(x, factor, y):\n    torch.mul(x, factor, out=y)\n"
FACTOR = {"factor": {"type": "scalar", "value": 1.5}}


def operand(*shape, dtype="float32"):
    return {"shape": list(shape) or None, "dtype": dtype}


def definition(**changes):
    return {
        "name": "scale",
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 40}},
        "inputs": {"x": operand("rows", "width"), "factor": operand()},
        "outputs": {"y": operand("rows", "width")},
        "reference": SCALE,
    } | changes


def workload(rows=8, **changes):
    return {"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": FACTOR} | changes


def solution(code=SCALE_INTO, *, of="scale", sources=None, **spec):
    spec = {"languages": ["pytorch"], "target_hardware": ["B200"], "entry_point": "main.py::run"} | spec
    files = [{"path": path, "content": text} for path, text in (sources or {"main.py": code}).items()]
    return {"name": "mine", "definition": of, "author": "me", "spec": spec, "sources": files}


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def put_problem(folder, defined=None, workloads=None):
    texts = {"definition.json": json.dumps(defined or definition()), "workload.jsonl": lines(workloads or [workload()])}
    put(folder, texts)


def put_solutions(folder, **solutions):
    put(folder, {f"{name}.json": json.dumps(one) for name, one in solutions.items()})
