"""Runs PyTorch's own samples of its products with and without `enable`, and prints how many reached our kernels.

It is a program of its own, since importing PyTorch's test helpers freezes its global flags.
"""

import sys
import warnings

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db

import fuselab.nn
from profiled import launches

NAMES = {"mm", "addmm", "bmm", "baddbmm", "matmul", "einsum", "tensordot", "linalg.multi_dot", "nn.functional.linear"}


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error), str(error)


def assert_same_outcome(call):
    """Returns True if our kernels took part."""
    expected = outcome(call)
    found = []
    with fuselab.nn.enable():
        count = launches(lambda: found.append(outcome(call)))
    if isinstance(expected, tuple):
        assert found[0] == expected
    else:
        for ours, theirs in zip(found[0], expected, strict=True):
            largest = theirs.nan_to_num().abs().max().item() if theirs is not None and theirs.numel() else 0
            assert_close(ours, theirs, rtol=0, atol=4e-6 * max(largest, 100), equal_nan=True, check_stride=True)
    return count > 0


def calls_of(op, sample):
    arguments = sample.input, *sample.args

    def with_gradients():
        result = op(*arguments, **sample.kwargs)
        sources = [t for t in torch.utils._pytree.tree_leaves(arguments) if getattr(t, "requires_grad", False)]
        return [result, *torch.autograd.grad(result.sum(), sources, allow_unused=True)]

    @torch.no_grad()
    def into(make):
        out = make(op(*arguments, **sample.kwargs))
        assert op(*arguments, **sample.kwargs, out=out) is out
        return [out]

    yield with_gradients
    if op.supports_out:
        yield lambda: into(lambda like: torch.full_like(like, torch.nan))
        yield lambda: into(lambda like: like.new_empty(0))
        yield lambda: into(lambda like: like.new_empty(*like.shape, 2)[..., 0])
        yield lambda: into(lambda like: like.double())
    if op.inplace_variant:
        yield torch.no_grad()(lambda: [op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)])


def main(device):
    warnings.simplefilter("ignore")
    with fuselab.nn.enable():
        torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)
    for op in (op for op in op_db if op.name in NAMES):
        samples = list(op.sample_inputs(device, torch.float32, requires_grad=True))
        samples += [sample.noncontiguous() for sample in samples]
        reached = [assert_same_outcome(call) for sample in samples for call in calls_of(op, sample)]
        for wrong in op.error_inputs(device) if op.error_inputs_func else ():
            given = wrong.sample_input
            assert_same_outcome(lambda op=op, given=given: op(given.input, *given.args, **given.kwargs))
        print(op.name, len(reached), sum(reached))


if __name__ == "__main__":
    main(sys.argv[1])
