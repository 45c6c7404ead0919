"""What measuring gives."""

import math
from dataclasses import dataclass, replace

from fuselab.verdicts.remarks import Disturbance, Remark

SLOW_SHARE = 0.5  # of the rate in fp32


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """The best that a device was seen to do, by the same stopwatch as times the variants."""

    bytes_per_s: float
    flops_per_s: dict[str, float]  # by the type of the arithmetic
    launch_ms: float  # what one more tiny kernel adds to a call
    cache_bytes: int  # of the last level

    def is_slow_in(self, unit: str) -> bool:
        """True if the library multiplies in that type far slower than in fp32, as on a CPU with no units for it."""
        return self.flops_per_s.get(unit, math.inf) < SLOW_SHARE * self.flops_per_s["fp32"]

    def bounding_unit(self, unit: str) -> str:
        """The units whose rate bounds arithmetic in that type. Any half type can be widened and run on fp32's."""
        return "fp32" if self.flops_per_s.get(unit, math.inf) < self.flops_per_s["fp32"] else unit

    def floor_ms(self, flops: float, data_bytes: float, unit: str | None = None) -> float:
        """The least time for that arithmetic, and for moving whatever part of the data no cache can hold.

        The arithmetic runs at the rate of `unit`, or without one at the best rate of any type.
        """
        rate = max(self.flops_per_s.values()) if unit is None else self.flops_per_s.get(unit, math.inf)
        return 1e3 * max(flops / rate, (data_bytes - self.cache_bytes) / self.bytes_per_s)


@dataclass(frozen=True, kw_only=True)
class Sustained:
    """Calls made alone and back to back, once they have kept the device busy for a second."""

    median_ms: float
    calls: int
    clock_mhz: int | None = None  # these two on a GPU only
    power_w: int | None = None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One callable's timing. The timer fills in the first fields, and those who watch it or vet it the rest."""

    samples_ms: tuple[float, ...]
    calls_a_sample: int  # a sample is a trimmed mean of this many, each flushed and timed apart
    launch_ms: float | None  # the median time that the host spent in a call; None on a CPU
    remarks: tuple[Remark, ...] = ()
    baseline_ms: tuple[float, ...] = ()  # the samples that its speed-up is over
    clock_mhz: tuple[int, int] | None = None  # the lowest and the highest
    throttled: tuple[str, ...] | None = None  # the driver's reasons; None where it gave no reading
    disturbance: Disturbance | None = None
    sustained: Sustained | None = None
    three_fp16_gemms: Sustained | None = None  # cuBLAS's, at the same shape

    def with_remark(self, remark: Remark) -> "Measurement":
        return replace(self, remarks=(*self.remarks, remark))


@dataclass(frozen=True, kw_only=True)
class OwnKernels:
    """What a candidate runs beside PyTorch's operators. Each field is None if it is not known."""

    runs_any: bool | None = None
    share: float | None = None  # of the time of its kernels and operators
