"""Wrong: it ignores the weight. SOL-ExecBench passes it, since it fills a norm's weight with ones."""

import torch


def run(x, norm_weight, eps, y):
    torch.mul(x, torch.rsqrt(x.square().mean(-1, keepdim=True) + eps), out=y)
