"""Small services of a CUDA device."""

import torch

from fuselab.pytorch import private

CYCLES_PER_MS = 2_000_000  # about a data-centre GPU's clock; callers leave a margin for a faster one


def capability_of(device: torch.device) -> int:
    """A GPU's compute capability as one number: 90 is sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def make_room(device: torch.device) -> None:
    """Frees the memory that torch has cached, so that other processes can use it, if that GPU is over half full."""
    free, total = torch.cuda.mem_get_info(device)
    if free < total / 2:
        torch.cuda.empty_cache()


def hold_gpu(ms: float) -> None:
    """Keeps the current stream busy for about that long."""
    private.spin_gpu(int(CYCLES_PER_MS * ms))
