import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from attempts import Problem, write
from cases import reference_case
from fuselab.formats.kernelbench import files, sizes
from fuselab.plan.memory import (
    BYTES_OF_TRUTHS,
    BYTES_TO_CALL,
    MemoryBudget,
    bytes_of_truths,
    share_of_device,
    share_still_needed,
    workers_for,
)
from fuselab.spec.methods import FOR_VARIANTS

GPU = SimpleNamespace(cores=16, free_bytes=80 * 2**30)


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


@pytest.fixture
def scores(tmp_path):
    """A case on a GPU whose input and output are tiny beside the scores between them."""
    problem = Problem("n = 2**15", "torch.rand(n, 8)", "", "pass", "return (x @ x.T).expand(4, -1, -1)[0] @ x")
    reference, _ = write(tmp_path, problem, {})
    return reference_case(files.read_reference(reference), "cuda:0")


def test_a_large_intermediate_result_leaves_room_for_fewer_workers(scores):
    largest = sizes.largest_step(scores.workload, scores.shape)
    assert largest == 2**30
    assert (workers_for(scores, GPU), workers_for(replace(scores, largest_step=largest), GPU)) == (12, 2)


def test_large_weights_make_large_truths_only_as_gradients(scores):
    case = replace(scores, shape=replace(scores.shape, elements=2**20), largest_step=100)
    assert bytes_of_truths(case) == 100 * BYTES_OF_TRUTHS
    for other in (replace(case, backward=True), replace(case, largest_step=0), replace(case, largest_step=2**30)):
        assert bytes_of_truths(other) == 2**20 * BYTES_OF_TRUTHS


def test_a_case_needs_less_as_it_is_judged_but_keeps_room_for_a_timing(scores):
    case = replace(scores, largest_step=2**28)
    shares = [share_still_needed(case, GPU, unjudged=6 - done, to_time=done) for done in range(6)]
    assert shares == sorted(shares, reverse=True) and shares[0] == share_of_device(case, 6, GPU)
    assert share_still_needed(case, GPU, unjudged=0, to_time=1) > share_of_device(case, 1, GPU)
