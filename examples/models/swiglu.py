"""The first half of an MLP block: one product, whose halves gate each other."""

import torch
from torch import nn

tokens, width, hidden = 8192, 1024, 2816


class Model(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate_and_up = nn.Linear(width, 2 * hidden, bias=False)

    def forward(self, x):
        gate, up = self.gate_and_up(x).chunk(2, -1)
        return nn.functional.silu(gate) * up


def get_inputs():
    return [torch.randn(tokens, width)]


def get_init_inputs():
    return [width, hidden]
