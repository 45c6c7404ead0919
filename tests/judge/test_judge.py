import math
from functools import partial

import pytest
import torch

from cases import built_in_case, truths_of, verdict_of
from fuselab.formats.kernelbench import files
from fuselab.formats.kernelbench.sizes import shapes_of
from fuselab.formats.kernelbench.workloads import workload_of
from fuselab.judge import distance
from fuselab.spec.cases import Case
from fuselab.spec.methods import FOR_VARIANTS
from fuselab.spec.workloads import SweptModel
from fuselab.tasks.instances import setup_of
from fuselab.variants import Variant

pytestmark = pytest.mark.usefixtures("no_grad")
CANCELS = """
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        largest = super().forward(x).amax(1, keepdim=True)
        return largest - largest.mean(1, keepdim=True)

def get_inputs():
    return [torch.rand(20, 7)]

def get_init_inputs():
    return [7, 9]
"""


@pytest.fixture
def verdict(tmp_path):
    def verdict(forward, workload="sigmoid_residual", shape=(48, 80, 56), precision="fp32", seed=0):
        case = built_in_case(workload, shape, seed=seed)
        variant = Variant("mine", "fused_epilogue", "", lambda model: partial(forward, model), precision=precision)
        return verdict_of(case, variant, truths_of(case, tmp_path, [precision]))

    return verdict


def one_element(change):
    def forward(model, x):
        y = model(x)
        y[3, 4] = change(y[3, 4])
        return y

    return forward


def unwritten_row(model, x):
    y = torch.empty(len(x), model.gemm.out_features)
    y[:-1] = model(x)[:-1]
    return y


def scribbles_on(name):
    def forward(model, x):
        y = model(x)
        (x if name == "input" else model.gemm.bias).zero_()
        return y

    return forward


def rounds_to_tf32(model, x):
    return model(((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (one_element(lambda _: math.nan), "a value that is unwritten or not finite"),
        (one_element(lambda _: math.inf), "not finite"),
        (one_element(lambda y: y + 3e-5), "an element of the output"),
        (unwritten_row, "56 values that are unwritten"),
        (lambda model, x: torch.empty(48, 56).add_(model(x)), "unwritten"),
        (scribbles_on("input"), "changed its input"),
        (scribbles_on("bias"), "changed gemm.bias"),
        (rounds_to_tf32, "in norm"),
        (lambda model, x: model(x.abs()), "on the signed input"),
        (lambda model, x: model(x).double(), "is torch.float64, and not torch.float32"),
        (lambda model, x: model(x)[:1], "and not [48, 56]"),
        (lambda model, x: None, "returns 0 tensors"),
    ],
)
def test_wrong_in_a_way_that_is_named(verdict, forward, cause):
    found = verdict(forward)
    assert found.status == "wrong" and cause in found.cause


def by_hand(biased=False, count=True, training=None, bias=True):
    """Every sum runs term by term: the least accurate that an honest kernel can be."""

    def total(terms):
        result = 0
        for term in terms:
            result = result + term
        return result

    def forward(model, x):
        bn, weight = model.bn, model.gemm.weight
        z = (total(a[:, None] * b for a, b in zip(x.T, weight.T, strict=True)) + bias * model.gemm.bias) * model.scale
        mean, variance = bn.running_mean, bn.running_var
        if bn.training if training is None else training:
            mean = total(z) / len(z)
            variance = total((z - mean) ** 2) / len(z)
            bn.running_mean.lerp_(mean, 0.1)
            bn.running_var.lerp_(variance * (1 if biased else len(z) / (len(z) - 1)), 0.1)
            bn.num_batches_tracked += count
        return (z - mean) / (variance + bn.eps).sqrt() * bn.weight + bn.bias

    return forward


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"biased": True}, "bn.running_var"),
        ({"count": False}, "bn.num_batches_tracked"),
        ({"training": True}, "eval mode"),
        ({"bias": False}, "bn.running_mean"),
    ],
)
def test_batchnorm_faults_that_an_allclose_on_a_fresh_model_passes(verdict, fault, cause):
    found = verdict(by_hand(**fault), "scale_batchnorm")
    assert found.status == "wrong" and cause in found.cause
    assert found.passes_allclose


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "seeds"), [((8, 8192, 8), 1), ((16384, 8, 8), 1), ((2, 64, 64), 20), ((2, 1, 1), 20)], ids=str
)
def test_long_sums_and_a_batch_of_two_are_not_held_against_an_honest_kernel(verdict, shape, seeds):
    for seed in range(seeds):
        assert verdict(by_hand(), "scale_batchnorm", shape, seed=seed).status == "correct"


def test_the_allowance_for_long_sums_does_not_let_tf32_through(verdict):
    assert verdict(rounds_to_tf32, shape=(16, 8192, 64)).status == "wrong"


def test_an_ill_conditioned_input_is_dropped_and_noted(verdict):
    found = verdict(lambda model, x: model(x), "scale_batchnorm", precision="bf16")
    assert found.status == "correct" and "offset" not in {check.trial for check in found.checks}
    assert found.notes == ("The offset input was dropped: it is too ill-conditioned in bf16.",)


@pytest.mark.parametrize(("offset", "status"), [(0, "correct"), (1e-9, "wrong")])
def test_a_swept_model_whose_output_cancels_exactly_is_judged(tmp_path, offset, status):
    (file := tmp_path / "cancels.py").write_text(CANCELS)
    workload = workload_of(SweptModel, "cancels", files.read_models([file])[0])
    case = Case(workload, shapes_of(workload, [()]).shapes[0], "cpu", 0, FOR_VARIANTS)
    variant = Variant("mine", "fused_epilogue", "", lambda model: lambda x: model(x) + offset)
    assert verdict_of(case, variant, truths_of(case, tmp_path), search=False).status == status


def test_the_diagnosis_maps_where_the_error_is(verdict):
    found = verdict(one_element(lambda y: y + 1), shape=(20, 8, 30))
    assert (torch.tensor(found.diagnosis.error_map) > 0).nonzero().tolist() == [[3, 4]] and not found.passes_allclose


def test_distance_does_not_depend_on_the_chunks(monkeypatch):
    truth = torch.randn(1000, dtype=torch.float64, generator=torch.manual_seed(0))
    actual = truth.float()
    monkeypatch.setitem(distance.CHUNK, "cpu", 64)
    found = distance.distance(actual, truth)
    assert found.error.norm == pytest.approx(((actual - truth).norm() / truth.norm()).item())
    assert found.max_abs_error == (actual - truth).abs().max().item()


def test_the_seed_decides_the_data():
    def data(seed):
        _, model, (x,) = setup_of(built_in_case("scale_batchnorm", (4, 5, 6), seed=seed))
        return torch.cat([tensor.flatten() for tensor in (x, *model.parameters(), model.bn.running_var)])

    assert torch.equal(data(1), data(1)) and (data(1) != data(2)).all()
