"""Right, on a GPU: one program normalises one row."""

import triton
import triton.language as tl


@triton.jit
def normalise(x, weight, y, eps, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    start = tl.program_id(0) * WIDTH
    row = tl.load(x + start + columns)
    scale = 1 / tl.sqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(y + start + columns, row * scale * tl.load(weight + columns))


def run(x, norm_weight, eps, y):
    normalise[(len(x),)](x, norm_weight, y, eps, WIDTH=x.shape[1])
