"""The state that a worker starts in, and that each task starts from."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fuselab.build.cache import cache_folder
from fuselab.profiling.ranges import within
from fuselab.pytorch.flags import use_tf32
from fuselab.spec.cases import Case
from fuselab.variants import Variant


def set_up() -> None:
    """Prepares a new worker: the compilers' caches, true fp32, and no gradients."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # some containers set it, and fp32 would not be fp32
    use_tf32(False)
    torch.set_grad_enabled(False)


@contextmanager
def clean_state(case: Case, variants: Sequence[Variant] = ()) -> Iterator[None]:
    """Wraps a task, so that nothing compiled for an earlier shape is used, and no device memory stays held."""
    if case.device != "cpu":
        torch.cuda.set_device(case.device)
    if any(variant.uses_dynamo for variant in variants):
        torch.compiler.reset()
    yield
    gc.collect(1)
    torch.cuda.empty_cache()


@contextmanager
def phase(name: str, case: Case, variant: Variant) -> Iterator[None]:
    """A clean state, inside the NVTX ranges of one variant's phase."""
    with clean_state(case, [variant]), within(case.workload.name, case.shape, variant.name, name):
        yield
