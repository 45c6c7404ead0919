"""Declares every variant once. Sweeps, tests and the report all read this table."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fuselab.spec.lazy import LazyModule
from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import Family
from fuselab.variants import ANY_TYPE, BATCHNORM, BOTH, SIGMOID, Epilogue, Variant
from fuselab.verdicts import HALF_TYPES, Precision

if TYPE_CHECKING:
    from fuselab.variants import baselines, kernels, traced
else:
    baselines, kernels, traced = (LazyModule(f"fuselab.variants.{name}") for name in ("baselines", "kernels", "traced"))

GPU = ("cuda",)
CHECK_BASELINES = ("eager", "compiled", "accelerated")  # what runs beside candidates, unless others are named
WITNESS = Gemm(48, 80, 56)
GROUPINGS: dict[str | None, Epilogue] = {None: "inside", "fused": "fused"}  # by epilogue; any other is "separate"


def _kernels(
    name: str,
    family: Family,
    idea: str,
    *,
    gemm: str | None = None,
    epilogue: str | None = None,
    library: str = "standard",
    **rest: Any,
) -> Variant:
    """Declares a GEMM and an epilogue, by their kernels' names, as `kernels.compose` takes them."""
    grouping = GROUPINGS.get(epilogue, "separate")
    make = partial(kernels.compose, library=library, gemm=gemm, epilogue=epilogue)
    return Variant(name, family, idea, make, library=library, epilogue=grouping, gemm=gemm, **rest)


def _on_tensor_cores(name: str, idea: str, *, epilogue: Epilogue, builds_on: str) -> Variant:
    """Declares the manual GEMM for half types. It has no hand-written epilogue, so it traces every model."""
    return Variant(
        name,
        "manual_gemm",
        idea,
        partial(traced.compose, library="standard", gemm="tensor_cores", placement=epilogue),
        builds_on=builds_on,
        general=True,
        devices=GPU,
        model_types=HALF_TYPES,
        capabilities=(80, 999),
        epilogue=epilogue,
        library="standard",
        compiles=True,
        gemm="tensor_cores",
    )


def _also_in_half(variant: Variant, **changes: Any) -> Variant:
    """Gives a variant of the tuned GEMM its form for half types, which needs Hopper and has nothing to split."""
    on_hopper: dict[str, Any] = {"devices": GPU, "capabilities": (90, 90)}
    in_half = replace(variant, model_types=HALF_TYPES, general=True, splits=(), **on_hopper, **changes)
    return replace(variant, in_half=in_half)


def _faulty(kernel: str, mistake: str, *, step: str = "epilogue", witness: Gemm = WITNESS, **rest: Any) -> Variant:
    """Declares a kernel with a known mistake. `step` says whether it is the GEMM or the epilogue."""
    return _kernels(f"faulty_{kernel}", "faulty", mistake, library="faulty", witness=witness, **{step: kernel}, **rest)


# fmt: off
_ALL = (
    Variant("eager", "baseline", "PyTorch as written", model_types=ANY_TYPE),
    Variant("compiled", "baseline", "torch.compile with static shapes", baselines.compiled,
            builds_on="eager", epilogue="fused", compiles=True, model_types=ANY_TYPE),
    Variant("compiled_autotuned", "baseline", "torch.compile, choosing kernels by timing them (max-autotune)",
            baselines.autotuned, builds_on="compiled", epilogue="fused", compiles=True, autotunes=True,
            model_types=ANY_TYPE),
    Variant("eager_tf32", "baseline", "eager with the GEMM's operands rounded to TF32",
            builds_on="eager", precision="tf32", devices=GPU, capabilities=(80, 999)),
    Variant("eager_bf16", "baseline", "eager with parameters and input already in bfloat16",
            builds_on="eager", precision="bf16"),

    _kernels("separate", "separate_kernels", "the library GEMM, then a kernel a step",
             epilogue="separate", model_types=ANY_TYPE),
    _kernels("separate_strided", "separate_kernels",
             "statistics from a block per feature with strided reads, and not from coalesced tiles",
             epilogue="strided", builds_on="separate", workloads=BATCHNORM),
    _kernels("separate_few_blocks", "separate_kernels", "the same strided reads from 256 blocks at most",
             epilogue="few_blocks", builds_on="separate_strided", workloads=BATCHNORM, devices=GPU),
    _kernels("separate_atomic", "separate_kernels", "statistics from an atomic addition per element",
             epilogue="atomic", builds_on="separate", workloads=BATCHNORM),

    _kernels("fused", "fused_epilogue", "the library GEMM, then as few vectorised passes as the arithmetic allows",
             epilogue="fused", builds_on="separate", model_types=ANY_TYPE),

    _kernels("manual_naive_unfused", "manual_gemm", "the definition of a matrix product, then a kernel a step",
             gemm="naive", epilogue="separate", builds_on="separate"),
    _kernels("manual_naive", "manual_gemm", "the definition of a matrix product, with the epilogue inside",
             gemm="naive", builds_on="manual_naive_unfused"),
    _kernels("manual_coalesced", "manual_gemm", "neighbouring lanes read neighbouring values",
             gemm="coalesced", builds_on="manual_naive"),
    _kernels("manual_tiled", "manual_gemm", "tiles are reused from shared memory (on a CPU, from the L1 cache)",
             gemm="tiled", builds_on="manual_coalesced"),
    _kernels("manual_registers", "manual_gemm", "a tile of outputs in each thread's registers, fed by vector loads",
             gemm="registers", builds_on="manual_tiled"),
    _kernels("manual_registers_unfused", "manual_gemm", "the register-tiled GEMM, then a kernel a step",
             gemm="registers", epilogue="separate", builds_on="manual_registers"),

    _also_in_half(
        Variant("tuned", "tuned",
                "Hopper's tensor cores, with fp32 as three fp16 products (on a CPU, a SIMD GEMM), epilogue inside",
                partial(traced.compose, library="tuned", gemm="tuned", placement="inside"),
                builds_on="manual_registers", capabilities=(90, 90), epilogue="inside", splits=("x",),
                library="tuned", compiles=True, gemm="tuned"),
        idea="TMA feeds the tensor cores, and the epilogue has warps of its own", builds_on="manual_tensor_cores"),
    _kernels("tuned_triton", "tuned", "the same three products in portable Triton, with both operands split first",
             gemm="tuned", library="triton", builds_on="tuned", devices=GPU, capabilities=(80, 999),
             splits=("x", "weight"), compiles=True),

    _faulty("no_scale", "the scale is left out before the statistics", workloads=BATCHNORM),
    _faulty("no_affine", "gamma and beta are left out", workloads=BATCHNORM),
    _faulty("one_pass_variance", "the variance is E[z^2] - E[z]^2", workloads=BATCHNORM),
    _faulty("mixed_features", "a block reduction sums different features together", workloads=BATCHNORM),
    _faulty("uneven_tree", "a tree reduction runs over a block that is no power of two",
            workloads=BATCHNORM, witness=Gemm(100, 80, 56)),
    _faulty("unsized_shared", "shared memory is not sized at launch",
            workloads=BATCHNORM, devices=GPU, witness=Gemm(1024, 80, 56)),
    _faulty("weight_layout", "the weight is indexed as [in, out]", step="gemm"),
    _faulty("no_residual", "the residual is left out", workloads=SIGMOID),
    _faulty("late_residual", "the residual is taken after the sigmoid", workloads=SIGMOID),

    _on_tensor_cores("manual_tensor_cores_unfused", "a plain GEMM on the tensor cores, then a kernel a step",
                     epilogue="separate", builds_on="separate"),
    _on_tensor_cores("manual_tensor_cores", "a plain GEMM on the tensor cores, with the epilogue inside",
                     epilogue="inside", builds_on="manual_tensor_cores_unfused"),

    Variant("accelerated", "tuned", "fuselab.nn.accelerate: every Linear on the tuned GEMM", baselines.accelerated,
            workloads=(), general=True, model_types=ANY_TYPE),
    _also_in_half(
        Variant("compiled_fuselab", "tuned",
                'torch.compile(backend="fuselab"): our kernels where its heuristic takes them',
                baselines.on_our_back_end, builds_on="compiled", workloads=(), general=True,
                epilogue="inside", splits=("x",), compiles=True)),
)
# fmt: on

VARIANTS = {variant.name: variant for variant in _ALL}


def swept() -> dict[str, Variant]:
    """The variants that a sweep offers: those that compute a built-in workload, in any type."""
    return {name: variant for name, variant in VARIANTS.items() if variant.workloads}


def for_users_models(variant: Variant) -> Variant:
    """Adapts a variant to a user's model, which may have graph breaks, and has no hand-written epilogue.

    One that rests on a hand-written epilogue is returned as it is.
    """
    if variant.workloads != BOTH or variant.family == "faulty" or variant.library == "triton":
        return variant
    if variant.library:
        make = partial(traced.compose, library=variant.library, gemm=variant.gemm, placement=variant.epilogue)
        return replace(variant, make=make, compiles=True, general=True)
    compiler: Any = variant.make
    return replace(variant, make=compiler and partial(compiler, fullgraph=False), general=True)


def swept_for_users_models() -> dict[str, Variant]:
    """The variants that a sweep of users' models offers. The back end is among them, since a user can call it."""
    adapted = {name: for_users_models(variant) for name, variant in swept().items()}
    return adapted | {"compiled_fuselab": VARIANTS["compiled_fuselab"]}


def baselines_of_a_check(precision: Precision) -> list[Variant]:
    """The variants that run beside candidates. PyTorch's own run in the candidates' accuracy class."""
    eager, compiled, accelerated = (for_users_models(VARIANTS[name]) for name in CHECK_BASELINES)
    idea = f"the reference as written, in {precision}"
    return [replace(eager, precision=precision, idea=idea), replace(compiled, precision=precision), accelerated]
