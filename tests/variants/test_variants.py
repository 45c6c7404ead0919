"""Every kernel in the registry, judged in this process, at sizes chosen to fall off the edges of its tiles."""

import functools
import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cases import built_in_case, truths_of, verdict_of
from fuselab.formats.kernelbench.workloads import BUILT_IN
from fuselab.plan import obstacles
from fuselab.tasks import judging, machine
from fuselab.variants.registry import VARIANTS

pytestmark = pytest.mark.usefixtures("no_grad")
AWKWARD = [
    (2, 1, 1),
    (3, 5, 7),
    (37, 101, 53),
    (64, 128, 64),
    (130, 260, 132),
    (5, 4099, 6),
    (1100, 70, 130),
    (4500, 9, 20),
]
describe = functools.cache(machine.describe)


def verdicts(case, folder, wanted):
    variants = [
        variant
        for variant in VARIANTS.values()
        if wanted(variant)
        and case.workload.name in variant.workloads
        and case.model_type in variant.model_types
        and not obstacles.in_the_machine(variant, describe(case.device))
    ]
    truths = truths_of(case, folder, {variant.precision for variant in variants})
    assert len(truths) == len(judging.list_trials(case))
    return {variant.name: verdict_of(case, variant, truths, search=False) for variant in variants}


def assert_standard_kernels_pass(case, folder):
    # Triton compiles for each divisibility of the sizes; test_tuned.py covers it with fewer shapes.
    found = verdicts(case, folder, lambda variant: variant.library in ("standard", "tuned"))
    assert len(found) >= 8
    assert {name: verdict.cause for name, verdict in found.items() if verdict.status != "correct"} == {}


@pytest.mark.parametrize(
    "shape", [*AWKWARD[:4], *(pytest.param(s, marks=pytest.mark.slow) for s in AWKWARD[4:])], ids=str
)
@pytest.mark.parametrize("workload", BUILT_IN)
def test_standard_kernels_are_correct_at_awkward_sizes(device, workload, shape, tmp_path):
    assert_standard_kernels_pass(built_in_case(workload, shape, device), tmp_path)


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(2, 150), st.integers(1, 300), st.integers(1, 150)),
    workload=st.sampled_from(list(BUILT_IN)),
    seed=st.integers(0, 1000),
)
def test_standard_cpu_kernels_are_correct_at_any_size_and_seed(tmp_path_factory, shape, workload, seed):
    assert_standard_kernels_pass(built_in_case(workload, shape, seed=seed), tmp_path_factory.mktemp("truth"))


# The one that faults on a GPU would ruin this process; test_sweep_command.py meets it in a worker.
MISTAKES = {
    "faulty_no_scale": "the multiplication by scale is left out",
    "faulty_no_affine": "the affine step",
    "faulty_one_pass_variance": "E[z^2] - E[z]^2",
    "faulty_mixed_features": "different features together",
    "faulty_uneven_tree": "no power of two",
    "faulty_weight_layout": "gemm.weight is read transposed",
    "faulty_no_residual": "the addition of the residual is left out",
    "faulty_late_residual": "the result of sigmoid in place of the residual",
}


@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if v.witness and "cpu" in v.devices])
def test_each_fault_is_caught_at_its_witness_and_named_without_its_declaration(device, name, tmp_path):
    variant = replace(VARIANTS[name], name="nameless", idea="")
    for workload, seed in itertools.product(variant.workloads, range(3)):
        case = built_in_case(workload, variant.witness, device, seed)
        verdict = verdict_of(case, variant, truths_of(case, tmp_path))
        assert verdict.status == "wrong" and MISTAKES[name] in verdict.cause and "unknown" not in verdict.cause_kind
        assert verdict.diagnosis.approximate == (name == "faulty_one_pass_variance")


def test_an_uneven_tree_is_right_at_a_power_of_two_which_is_why_it_needs_a_witness(device, tmp_path):
    variant = VARIANTS["faulty_uneven_tree"]
    case = built_in_case("scale_batchnorm", (64, 80, 56), device)
    assert verdicts(case, tmp_path, variant.__eq__)[variant.name].status == "correct"


def test_declarations_are_consistent():
    for variant in VARIANTS.values():
        assert variant.builds_on is None or variant.builds_on in VARIANTS
        assert (variant.family == "faulty") == (variant.witness is not None)
