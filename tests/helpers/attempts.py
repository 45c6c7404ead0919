"""Writes references and candidates in KernelBench's format, and checks them through the workers."""

from contextlib import ExitStack
from textwrap import dedent, indent
from typing import NamedTuple

from fuselab.plan import experiment
from fuselab.plan.check import Check
from fuselab.run import filling

IMPORTS = "import os, time, threading\nimport torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"


def _lines(code):
    return indent(dedent(code).strip().replace("; ", "\n"), " " * 8)


class Problem(NamedTuple):
    sizes: str
    inputs: str
    arguments: str
    setup: str
    forward: str
    takes: str = "x"

    def _class(self, name, setup, forward):
        return (
            f"class {name}(nn.Module):\n    def __init__(self, {self.arguments}):\n        super().__init__()\n"
            f"{_lines(setup)}\n\n    def forward(self, {self.takes}):\n{_lines(forward)}\n"
        )

    @property
    def reference(self):
        functions = (
            f"def get_inputs():\n    return [{self.inputs}]\n\ndef get_init_inputs():\n    return [{self.arguments}]\n"
        )
        return f"{IMPORTS}\n{self.sizes}\n\n{self._class('Model', self.setup, self.forward)}\n{functions}"

    def candidate(self, forward=None, *, setup=None, more="", top=""):
        setup = f"{self.setup if setup is None else setup}; {more}"
        return f"{IMPORTS}\n{dedent(top)}\n\n{self._class('ModelNew', setup, forward or self.forward)}"


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(folder, problem, candidates):
    (folder / "attempts").mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(problem.reference)
    for name, text in candidates.items():
        (folder / "attempts" / f"{name}.py").write_text(text)
    return str(folder / "model.py"), str(folder / "attempts")


def check(folder, problem, candidates, *overrides):
    """The rows by variant, without probes, MLflow or a report."""
    reference, attempts = write(folder, problem, candidates)
    overrides = [
        "device=cpu",
        "variants=eager",
        "probes=none",
        "timing.budget_s=0.01",
        f"out='{folder}/out'",
        *overrides,
    ]
    defined = experiment.define(Check.of_paths(reference, [attempts]), overrides)
    with ExitStack() as owner:
        filling.fill(defined, owner)
    return {row.variant: row for row in defined.folder.read().rows}


MLP = Problem(
    "batch_size, width = 21, 40",
    "torch.rand(batch_size, width)",
    "width",
    "self.up = nn.Linear(width, width); self.down = nn.Linear(width, width)",
    "return self.down(F.gelu(self.up(x))) + x",
)
CONV = Problem(
    "batch_size = 5\nchannels = 6\nside = 9\nshape = (channels, side, side)",
    "torch.rand(batch_size, *shape)",
    "channels",
    "self.conv = nn.Conv2d(channels, 8, 3); self.bn = nn.BatchNorm2d(8); "
    "self.gain = nn.Parameter(torch.randn(8, 1, 1))",
    "return torch.relu(self.bn(self.conv(x))) * self.gain",
)
LINEAR = Problem(
    "batch_size = 19\ninput_size = 70\nhidden_size = 24",
    "torch.rand(batch_size, input_size)",
    "input_size, hidden_size",
    "self.fc = nn.Linear(input_size, hidden_size)",
    "return torch.tanh(self.fc(x)) * 3",
)
ATTENTION = Problem(
    "M = N = 12\nK = 20",
    "torch.rand(M, K), torch.rand(K, N), torch.randint(0, 2, (M, N)).bool(), 0.5",
    "",
    "pass",
    "s = (a @ b) * scale; return torch.softmax(a, dim=1), s.masked_fill(mask, -torch.inf)",
    "a, b, mask, scale",
)
