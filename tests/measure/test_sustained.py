import itertools

import pytest
import torch

from cases import built_in_case
from fuselab.measure import sustained
from fuselab.measure.stopwatch import Reading
from fuselab.tasks import timing


def test_only_calls_after_a_second_of_load_count(monkeypatch):
    """A made-up device takes 10 ms a call at first, and 20 ms once it has been busy for 0.9 s."""

    class Device:
        now_s, flushes, calls = 0.0, 0, 0

        def flush(self):
            self.flushes += 1

        def time(self, call, _):
            latency_ms = 10 if self.now_s < 0.9 else 20
            self.now_s, self.calls = self.now_s + latency_ms / 1e3, self.calls + 1
            return Reading(latency_ms, latency_ms)

    device = Device()
    monkeypatch.setattr(sustained, "stopwatch_for", lambda _: device)
    found = sustained.measure("cpu", lambda: None, clock=lambda: device.now_s)
    assert (found.median_ms, found.clock_mhz, found.power_w) == (20, None, None)
    assert 25 <= found.calls <= 28 and device.flushes == device.calls


def test_a_call_longer_than_the_whole_window_is_still_sampled():
    assert sustained.measure("cpu", lambda: None, clock=itertools.count(0, 10).__next__).calls >= 1


@pytest.mark.gpu
def test_a_gpu_has_its_clock_and_power_beside_the_time():
    x = torch.rand(2048, 2048, device="cuda")
    found = timing._sustained(built_in_case(device="cuda:0"), lambda: x @ x)
    assert found.median_ms > 0 and found.calls > 1 and 100 < found.clock_mhz < 5000 and 10 < found.power_w < 2000
