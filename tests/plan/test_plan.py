import pytest

from attempts import LINEAR, write
from fuselab.plan import experiment as experiments
from fuselab.plan import obstacles, sizes
from fuselab.plan.check import Check
from fuselab.plan.planner import Planner
from fuselab.plan.sweep import Sweep
from fuselab.runtime.process import Limits
from fuselab.spec import config
from fuselab.tasks import remote
from fuselab.variants.registry import VARIANTS
from fuselab.verdicts import wording
from made_up import CPU, GPU


def cases(*overrides, machine=CPU):
    with remote.new_pool(Limits(60, 60)) as pool:
        return Planner(experiments.define(Sweep(), overrides), machine, pool).cases()


def reasons(planned):
    return {variant.name: wording.of_ending(ending) for one in planned for variant, ending in one.ended}


@pytest.mark.parametrize("experiment", config.experiments())
@pytest.mark.parametrize("machine", [CPU, GPU], ids=["cpu", "gpu"])
def test_every_experiment_runs_each_fault_at_its_witness_and_no_large_shape(experiment, machine):
    planned = cases(f"experiment={experiment}", machine=machine)
    ran = {(v.name, one.case.shape.gemm) for one in planned for v in one.variants if v.family == "faulty"}
    assert {(v.name, v.witness) for v in VARIANTS.values() if v.witness and machine.back_end in v.devices} <= ran
    assert max(shape.flops for _, shape in ran) <= obstacles.FAULTY_MAX_FLOPS


def test_the_default_on_a_gpu_has_twelve_shapes_and_autotunes_only_the_headline_ones():
    planned = [one for one in cases("workloads=scale_batchnorm", machine=GPU) if VARIANTS["tuned"] in one.variants]
    assert len(planned) >= 12
    autotuned = [str(one.case.shape) for one in planned if VARIANTS["compiled_autotuned"] in one.variants]
    assert autotuned == ["1024x8192x8192", "16384x4096x4096"]


def test_sizes_replace_the_experiments_own():
    def shapes(*given):
        return {str(one.case.shape) for one in cases("experiment=smoke", "variants=eager", *given)}

    assert shapes("batch=[2,3]", "in_features=4", "out_features=[5,6,5]") == {"2x4x5", "2x4x6", "3x4x5", "3x4x6"}
    assert shapes("batch=9") == {"9x101x53"}


def test_a_size_that_is_set_twice_goes_by_its_role_in_a_check_and_by_its_name_in_a_sweep(tmp_path):
    reference, _ = write(tmp_path, LINEAR, {})
    for request, expected in ((Check.of_paths(reference, []), 4), (Sweep.of_paths([reference]), 8)):
        defined = experiments.define(request, ["batch=4", "batch_size=8"])
        assert sizes.grid_of(defined.config, defined.selection.workloads[0]).axes == {"batch_size": [expected]}


def test_globs_may_overlap_but_a_name_listed_twice_is_measured_twice():
    chosen = experiments.define(Sweep(), ["variants=[fused,fus*,eager,eager]"]).selection.variants
    assert [variant.name for variant in chosen] == ["fused", "eager", "eager#2"]


def test_what_cannot_run_is_skipped_with_the_reason_and_the_remedy():
    def on(**changes):
        return reasons(
            cases("experiment=smoke", "variants=[eager,fused,tuned*,compiled]", machine=GPU.model_copy(update=changes))
        )

    assert on() == {}
    assert on(capability=80) == {"tuned": "This GPU is sm_80; run it on one that is sm_90."}
    assert (
        set(found := on(versions={"c++": "1", "triton": "1"})) == {"fused", "tuned"} and "CUDA_HOME" in found["fused"]
    )
    assert (
        set(found := on(versions={})) == {"fused", "tuned", "tuned_triton", "compiled"}
        and "install g++" in found["fused"]
    )
    assert on(versions=GPU.versions | {"nvcc": "Build cuda_12.4.r12.4"}).keys() == {"tuned"}
    assert "GiB are free" in on(free_bytes=1000)["eager"]
    assert "device=cuda" in reasons(cases("variants=eager_tf32"))["eager_tf32"]


def test_batchnorm_at_batch_1_is_skipped():
    sigmoid, batchnorm = cases("experiment=smoke", "variants=eager", "batch=1")
    assert sigmoid.variants and not batchnorm.variants and "batch of 2 or more" in reasons([batchnorm])["eager"]


def test_a_named_variant_that_cannot_serve_a_workload_is_skipped_and_a_glob_leaves_it_out():
    sigmoid, batchnorm = cases("experiment=smoke", "variants=[eager,separate_strided,separate_a*]")
    assert [variant.name for variant in batchnorm.variants] == ["eager", "separate_strided", "separate_atomic"]
    assert reasons([sigmoid]) == {
        "separate_strided": "Its epilogue is written by hand, for the built-in scale_batchnorm only."
    }
