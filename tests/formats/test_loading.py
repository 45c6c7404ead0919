"""A built-in workload and a user's file are one kind of thing."""

from dataclasses import replace

import pytest
import torch

from attempts import LINEAR, Problem, write
from cases import candidate_in, reference_case
from fuselab.formats.kernelbench.executing import run_reference
from fuselab.formats.kernelbench.files import read_reference
from fuselab.formats.kernelbench.loading import subject_of
from fuselab.formats.kernelbench.sizes import shapes_of
from fuselab.formats.kernelbench.workloads import BUILT_IN, workload_of
from fuselab.pytorch.flags import Flags
from fuselab.spec.cases import Case
from fuselab.spec.files import File, Source
from fuselab.spec.methods import FOR_VARIANTS
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Reference
from fuselab.tasks.instances import side_by_side

USERS = workload_of(Reference, "mine", File(Source("mine.py", LINEAR.reference)))
REQUIRED_NAMES = "\nModel = get_inputs = get_init_inputs = None"


def output_of(case):
    subject = subject_of(case)
    return subject.new_model()(*subject.new_inputs(0))


@pytest.mark.parametrize("workload", [*BUILT_IN.values(), USERS], ids=lambda workload: workload.name)
def test_any_workload_runs_at_a_gemms_sizes_and_at_its_own_names_for_them(workload):
    by_gemm = Case(workload, Shape.of_gemm(3, 5, 7), "cpu", 0, FOR_VARIANTS)
    (named,) = shapes_of(workload, [workload.assignments(by_gemm.shape)]).shapes
    one, other = output_of(by_gemm), output_of(replace(by_gemm, shape=named))
    assert one.shape == (3, 7) and torch.equal(one, other)
    assert named.gemm == (3, 5, 7) and str(named).startswith("batch_size=3,") and str(by_gemm.shape) == "3x5x7"


def test_a_size_that_the_file_derives_follows_the_one_that_was_set():
    assert run_reference(Source("sizes.py", "n = 2\narea = n * n" + REQUIRED_NAMES), (("n", 5),)).area == 25
    layers = Source("sizes.py", "hidden = [8, 8]\nwidths = [1] + hidden" + REQUIRED_NAMES)
    assert run_reference(layers, (("hidden", (2, 3)),)).widths == [1, 2, 3]


def test_a_candidate_cannot_change_a_tensor_that_the_reference_is_built_with(tmp_path, monkeypatch, no_grad):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    problem = Problem("gain = torch.rand(4)", "torch.rand(4)", "gain", "self.gain = gain", "return x * self.gain")
    reference, attempts = write(tmp_path, problem, {"zeroes": problem.candidate(setup="gain.zero_()")})
    case = reference_case(read_reference(reference))
    side_by_side(case, [candidate_in(f"{attempts}/zeroes.py")])
    assert subject_of(case).new_model().gain.all()


def test_flags_hold_inside_their_block_and_nowhere_else():
    flags = Flags()
    with flags.applied():
        torch.set_float32_matmul_precision("high")
    assert torch.get_float32_matmul_precision() == "highest"
    with flags.applied():
        assert torch.get_float32_matmul_precision() == "high"
