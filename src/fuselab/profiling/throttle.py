"""Reads a GPU's clock and power, and the driver's reasons for holding the clock down. It changes no setting."""

import contextlib
import math
import time

import pynvml
import torch

INTERVAL_S = 0.02
REASONS = {
    pynvml.nvmlClocksEventReasonSwPowerCap: "power cap",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power brake",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "temperature (driver)",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "temperature (hardware)",
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware slowdown",
}


def driver_version() -> str | None:
    """The version of NVIDIA's driver, if there is one."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    return None


class ThrottleLog:
    """Collects a GPU's clock, power and reasons for throttling. It stays empty on a CPU, or if the driver refuses."""

    def __init__(self, device: torch.device) -> None:
        self.clocks: list[int] = []
        self.watts: list[float] = []
        self.flags = 0  # every reason so far, as NVML's bits
        self.last = -math.inf  # the time of the last reading
        self.handle = None
        if device.type == "cuda":
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self.handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")

    def poll(self) -> None:
        """Takes a reading, unless the last is under INTERVAL_S old."""
        if self.handle is None or time.perf_counter() < self.last + INTERVAL_S:
            return
        with contextlib.suppress(pynvml.NVMLError):
            self.flags |= pynvml.nvmlDeviceGetCurrentClocksEventReasons(self.handle)
            self.clocks.append(pynvml.nvmlDeviceGetClockInfo(self.handle, pynvml.NVML_CLOCK_SM))
            self.watts.append(pynvml.nvmlDeviceGetPowerUsage(self.handle) / 1e3)
        self.last = time.perf_counter()

    @property
    def clock_mhz(self) -> tuple[int, int] | None:
        """The lowest and the highest clock that were read."""
        return (min(self.clocks), max(self.clocks)) if self.clocks else None

    @property
    def reasons(self) -> tuple[str, ...] | None:
        """Every reason for throttling that was read, or None without any reading."""
        return tuple(name for flag, name in REASONS.items() if self.flags & flag) if self.clocks else None
