"""BatchNorm from the statistics that the GEMM's tiles left."""

import triton
import triton.language as tl


@triton.jit
def merge(
    means, m2s, whole_mean, whole_variance, running_mean, running_var, batches_tracked, batch, out, momentum,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Welford's merge, in a fixed order; updates the buffers. Means are summed as distances from the first."""
    features = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, groups = features < out, tl.cdiv(batch, TILE)
    origin = tl.load(means + features, inside)
    origin = tl.where(tl.abs(origin) < float("inf"), origin, 0.0)  # Inf - Inf would make an infinite mean NaN
    distance, m2 = tl.zeros([32, BLOCK], tl.float32), tl.zeros([32, BLOCK], tl.float32)
    for start in range(0, groups, 32):
        at, rows, wanted = _groups_from(start, features, batch, out, TILE)
        distance += tl.where(wanted, rows / batch * (tl.load(means + at, wanted) - origin[None, :]), 0.0)
    mean = origin + tl.sum(distance, 0)
    for start in range(0, groups, 32):
        at, rows, wanted = _groups_from(start, features, batch, out, TILE)
        apart = tl.load(means + at, wanted) - mean[None, :]
        m2 += tl.where(wanted, tl.load(m2s + at, wanted) + rows * apart * apart, 0.0)
    total = tl.sum(m2, 0)

    tl.store(whole_mean + features, mean, inside)
    tl.store(whole_variance + features, total / batch, inside)
    _move_towards(running_mean + features, mean, momentum, inside)
    _move_towards(running_var + features, total / (batch - 1), momentum, inside)
    if tl.program_id(0) == 0:
        tl.atomic_add(batches_tracked, 1)


@triton.jit
def _groups_from(start, features, batch, out, TILE: tl.constexpr):
    groups = (start + tl.arange(0, 32)[:, None]).to(tl.int64)
    rows = tl.minimum(TILE, batch - groups * TILE).to(tl.float32)
    return groups * out + features[None, :], rows, (rows > 0) & (features[None, :] < out)


@triton.jit
def _move_towards(running, value, momentum, inside):
    old = tl.load(running, inside)
    tl.debug_barrier()  # several warps hold copies of a feature, and each must read before one writes
    tl.store(running, (1 - momentum) * old + momentum * value, inside)


@triton.jit
def normalise(y, mean, variance, gamma, beta, batch, out, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    across = tl.cdiv(out, BLOCK)
    rows = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    features = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    known = features < out
    gain = tl.load(gamma + features, known) * tl.rsqrt(tl.load(variance + features, known, 1.0) + eps)
    at, inside = y + rows * out + features, (rows < batch) & known
    tl.store(
        at, (tl.load(at, inside) - tl.load(mean + features, known)) * gain + tl.load(beta + features, known), inside
    )
