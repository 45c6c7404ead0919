import threading
from types import SimpleNamespace

import pytest

from fuselab.plan.memory import BYTES_TO_CALL, MemoryBudget
from fuselab.spec.methods import FOR_VARIANTS


def case_of(elements):
    return SimpleNamespace(shape=SimpleNamespace(elements=elements), method=FOR_VARIANTS, backward=False)


@pytest.mark.parametrize(("first", "second", "together"), [(60, 40, True), (60, 41, False), (1000, 1, False)])
def test_a_case_waits_until_it_fits_and_one_over_the_budget_runs_alone(first, second, together):
    budget, entered = MemoryBudget(SimpleNamespace(free_bytes=2 * 100 * BYTES_TO_CALL)), threading.Event()

    def enter():
        with budget.room_for(case_of(second)):
            entered.set()

    with pytest.raises(KeyError), budget.room_for(case_of(first)):
        threading.Thread(target=enter, daemon=True).start()
        assert entered.wait(10 if together else 0.1) == together
        raise KeyError  # a failure gives the room back too
    assert entered.wait(10)
