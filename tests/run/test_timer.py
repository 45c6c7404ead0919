from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cases import built_in_case
from fuselab.run.timer import Timer
from fuselab.spec.shapes import Gemm
from fuselab.spec.workloads import Outline

CASE = built_in_case(shape=(5, 7, 9), device="cuda:0")


def ceilings_of(*cases):
    """Each timing of a ceiling gives the next number."""
    numbers = iter(range(len(cases)))
    timer = Timer(SimpleNamespace(call=lambda *_: next(numbers)), None, None, nullcontext)
    return [timer._ceiling_of_splitting(None, case) for case in cases]


def test_the_ceiling_of_splitting_is_timed_once_for_each_size():
    traced = replace(CASE, outline=Outline(gemms=(Gemm(5, 7, 9),)))
    assert ceilings_of(CASE, built_in_case(shape=(6, 7, 9), device="cuda:0"), traced) == [0, 1, 0]


@pytest.mark.parametrize(
    "changes",
    [{"half_type": "bf16"}, {"backward": True}, {"device": "cpu"}, {"outline": Outline(gemms=(Gemm(5, 7, 9),) * 2)}],
)
def test_three_fp16_products_are_no_ceiling_of_any_other_call(changes):
    assert ceilings_of(replace(CASE, **changes)) == [None]
