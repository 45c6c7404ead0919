"""What a sweep in a half type plans."""

from dataclasses import replace

import pytest

from cases import built_in_case
from fuselab.plan import experiment as experiments
from fuselab.plan import obstacles
from fuselab.plan.planner import Planner
from fuselab.plan.sweep import Sweep
from fuselab.runtime.process import Limits
from fuselab.spec import config
from fuselab.spec.shapes import Gemm, Shape
from fuselab.spec.workloads import Outline
from fuselab.tasks import remote
from fuselab.variants import facts
from fuselab.variants.registry import VARIANTS
from fuselab.verdicts import wording
from made_up import CEILINGS, GPU

TENSOR_CORES = {"manual_tensor_cores", "manual_tensor_cores_unfused"}


def plan(*overrides, machine=GPU):
    defined = experiments.define(Sweep(), ["experiment=smoke", "workloads=sigmoid_residual", *overrides])
    with remote.new_pool(Limits(60, 60)) as pool:
        return Planner(defined, machine, pool).cases()[-1]


def reasons(planned):
    return {variant.name: wording.of_ending(ending) for variant, ending in planned.ended}


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_by_default_it_has_only_the_variants_of_that_type_and_traces_a_built_in_model(half):
    planned = plan(f"precision={half}")
    assert planned.case.half_type == planned.case.workload.precision == half
    names = {variant.name for variant in planned.variants}
    assert names == {"eager", "compiled", "separate", "fused", "tuned", *TENSOR_CORES}
    assert reasons(planned).keys() == {"compiled_autotuned"}
    assert {variant.precision for variant in planned.variants} == {half}
    assert all(variant.generates_epilogue for variant in planned.variants if variant.library)


def test_a_variant_for_another_type_has_a_row_only_if_it_is_named():
    assert not any(key.rpartition("/")[2] in TENSOR_CORES for key in plan().keys)
    in_fp16 = reasons(plan("precision=fp16", "variants=[tuned_triton,eager_bf16,manual_tiled,faulty_*]"))
    reason = "It is only for a model in fp32, and this one is in fp16."
    assert in_fp16 == dict.fromkeys(["tuned_triton", "eager_bf16", "manual_tiled"], reason)
    assert "in fp16 or bf16, and this one is in fp32" in reasons(plan("variants=manual_tensor_cores")).popitem()[1]


def test_the_tuned_kernel_splits_nothing_in_a_half_type_and_needs_a_gpu():
    planned = plan("precision=bf16", "variants=[tuned,tuned]")
    assert [variant.name for variant in planned.variants] == ["tuned", "tuned#2"]
    case = replace(planned.case, outline=Outline(gemms=(Gemm(8, 16, 32),), moved=(("inside", 8 * 32),)))
    work = facts.work_of(planned.variants[1], case)
    assert (work.unit, work.flops, work.bytes) == ("bf16", 2 * 8 * 16 * 32, 2 * (8 * 16 + 16 * 32 + 8 * 32))
    on_a_cpu = plan("precision=bf16", "variants=tuned", machine=GPU.model_copy(update={"device": "cpu"}))
    assert reasons(on_a_cpu) == {"tuned": "In a half type it exists only for an NVIDIA GPU; run with device=cuda."}


def test_the_tensor_cores_need_sm_80():
    planned = plan("precision=fp16", "variants=manual*", machine=GPU.model_copy(update={"capability": 75}))
    assert reasons(planned) == dict.fromkeys(TENSOR_CORES, "This GPU is sm_75; run it on one that is sm_80 or later.")


@pytest.mark.parametrize(
    ("half", "rate", "limit_s", "is_skipped"),
    [("bf16", 1e9, 0.75, True), ("bf16", 1e9, 3, False), ("bf16", 3e9, 0.1, False), (None, 1e9, 0.1, False)],
    ids=["slow", "within the limit", "nearly as fast as fp32", "in fp32"],
)
def test_a_shape_is_skipped_where_the_device_is_too_slow_in_the_half_type(half, rate, limit_s, is_skipped):
    case = replace(built_in_case(), half_type=half, outline=Outline(gemms=(Gemm(500, 1000, 1000),) * 2))
    ceilings = replace(CEILINGS, flops_per_s={"fp32": 4e9, "bf16": rate})
    ending = obstacles.too_slow_in_half(case, config.load([f"timing.max_call_s={limit_s}"]), ceilings)
    assert bool(ending) == is_skipped
    assert not ending or "slowly in bf16, so a call would take about 2 s" in wording.of_ending(ending)


def test_a_gate_is_autotuned_at_the_sizes_that_were_set_though_its_product_is_twice_as_wide():
    chosen = ("batch_size", 8), ("in_features", 16), ("out_features", 32)
    case = replace(built_in_case(), shape=Shape(8, 16, 64, chosen=chosen))

    def is_autotuned(shape):
        settings = config.load([f"autotune_shapes=[{shape}]"])
        return not obstacles.obstacle(VARIANTS["compiled_autotuned"], case, settings, GPU, is_named=False)

    assert is_autotuned("8x16x32") and is_autotuned("8x16x64") and not is_autotuned("8x16x16")
