"""The inputs that a variant is judged on, and the seeded data for each."""

import math
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from fuselab.judge import Trial
from fuselab.workloads import Case

LARGE_FLOPS = 30e9
LARGE_CPU_ELEMENTS = 2**22

TIMED = Trial("uniform")
_ALWAYS = (TIMED, Trial("offset", offset=100.0), Trial("signed (eval mode)", signed=True, training=False))
_UNLESS_LARGE = (
    Trial("signed", signed=True),
    Trial("wide 1e4", signed=True, spread=1e4),
    Trial("wide 1e20", signed=True, spread=1e20),
)


def is_large(case: Case) -> bool:
    return case.shape.flops > LARGE_FLOPS or (case.device == "cpu" and case.shape.elements > LARGE_CPU_ELEMENTS)


def trials_for(case: Case) -> list[Trial]:
    trials = _ALWAYS if is_large(case) else _ALWAYS + _UNLESS_LARGE
    return [trial for trial in trials if trial.training or case.workload.batch_statistics]


@torch.no_grad()
def materialise(case: Case, trial: Trial, *, default_parameters: bool = False) -> tuple[nn.Module, Tensor]:
    """The plain model and its input."""
    torch.manual_seed(case.seed)
    batch, in_features, out_features = case.shape
    with torch.device(case.device):
        model = resolve_name(case.workload.model)(in_features, out_features)
        for module in model.modules():
            # Its initial ones and zeros would hide a kernel that ignores them.
            if isinstance(module, nn.BatchNorm1d) and not default_parameters:
                assert module.running_mean is not None and module.running_var is not None
                module.weight.normal_(1, 0.5)
                module.bias.normal_(0, 0.5)
                module.running_mean.normal_(0, 0.5)
                module.running_var.uniform_(0.5, 1.5)
        x = (torch.randn if trial.signed else torch.rand)(batch, in_features) + trial.offset
        if trial.spread != 1:
            reach = math.log10(trial.spread) / 2
            columns = torch.logspace(-reach, reach, in_features)[torch.randperm(in_features)]
            x *= columns
            model.gemm.weight /= columns
    return model.train(trial.training), x
