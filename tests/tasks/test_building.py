from functools import partial

import pytest

from attempts import LINEAR
from fuselab.formats.kernelbench.workloads import workload_of
from fuselab.runtime.process import Limits
from fuselab.spec.cases import Case
from fuselab.spec.files import File, Source
from fuselab.spec.methods import FOR_CANDIDATES
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Reference
from fuselab.tasks import remote
from fuselab.variants import CandidateVariant


@pytest.mark.parametrize("build", [remote.sandboxed.build, remote.sandboxed.build_quickly])
def test_a_build_for_a_gpu_imports_and_constructs_but_allocates_and_calls_nothing(tmp_path, build):
    noting = LINEAR.candidate("1 / 0", more=f"open('{tmp_path}/seen', 'w').write(str(self.fc.weight.device))")
    workload = workload_of(Reference, "model", File(Source(f"{tmp_path}/model.py", LINEAR.reference)))
    case = Case(workload, Shape(chosen=()), "cuda:0", 0, FOR_CANDIDATES)
    variant = CandidateVariant("mine", "candidate", file=File(Source(f"{tmp_path}/mine.py", noting)), reference="model")
    with remote.new_pool(Limits(60, 60)) as pool:
        pool.call_in_sandbox(remote.occupant(case, variant), None, partial(build, case, variant))
    assert (tmp_path / "seen").read_text() == "meta"
