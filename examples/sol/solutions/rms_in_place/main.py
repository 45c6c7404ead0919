"""Right. It is passed its output, and has a second source file."""

import torch
from row_scales import inverse_rms


def run(x, norm_weight, eps, y):
    torch.mul(x, inverse_rms(x, eps), out=y)
    y.mul_(norm_weight)
