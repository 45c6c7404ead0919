"""A problem whose tensors take much of the device."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from cases import built_in_case
from fuselab.judge import subject
from fuselab.judge.truth import HUGE
from fuselab.tasks import proxy


def test_each_drawn_input_is_freed_before_the_next_is_copied(monkeypatch):
    drawn, alive = weakref.WeakSet(), []

    def draw():
        inputs = torch.ones(2), {"weights": [torch.ones(3), torch.ones(4)]}, 0.5
        drawn.update(x.untyped_storage() for x in (inputs[0], *inputs[1]["weights"]))
        return inputs

    monkeypatch.setattr(subject, "copy_with_layout", lambda x: alive.append(len(drawn)) or x.clone())
    _, more, number = subject.Subject(make_model=torch.nn.Identity, draw_inputs=draw).new_inputs(0)
    assert alive == [3, 2, 1]
    assert ([len(x) for x in more["weights"]], number) == ([3, 4], 0.5)


@pytest.mark.parametrize(
    ("elements", "free", "expected"),
    [(2 * HUGE, 40, ["emptied", "task", "emptied"]), (2 * HUGE, 60, ["task"]), (HUGE, 40, ["task"])],
)
def test_a_worker_and_its_sandbox_leave_each_other_room_on_a_full_gpu(monkeypatch, elements, free, expected):
    events = []
    sandbox = SimpleNamespace(run=lambda returns, task, extra_s: task())
    monkeypatch.setattr(proxy, "_link_to", lambda *_: (sandbox, None))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 100))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    case = built_in_case(device="cuda:0")
    case = replace(case, shape=replace(case.shape, elements=elements))
    candidate = proxy.RemoteCandidate(case, SimpleNamespace(name="mine", precision="fp32"))
    assert candidate.ask(int, lambda: events.append("task") or 7) == 7
    assert events == expected
