import itertools

import nvtx

from fuselab.spec import config
from fuselab.spec.cases import Case
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import WORKLOADS
from fuselab.tasks import judging, timing
from fuselab.variants.registry import VARIANTS


def test_nvtx_ranges_nest_as_workload_shape_variant_phase(monkeypatch, tmp_path, no_grad):
    stack, seen = [], set()

    class Range:
        def __init__(self, name):
            self.name = name

        def __enter__(self):
            stack.append(self.name)
            seen.add(tuple(stack))

        def __exit__(self, *_):
            assert stack.pop() == self.name

    monkeypatch.setattr(nvtx, "annotate", Range)
    case, variants = (
        Case(WORKLOADS["sigmoid_residual"], Shape.of_gemm(4, 5, 6), "cpu", 0),
        [VARIANTS["eager"], VARIANTS["fused"]],
    )
    truths = [judging.find_truth(case, trial, ["fp32"], tmp_path, None) for trial in judging.list_trials(case)]
    seen.clear()
    for variant in variants:
        judging.judge(case, variant, truths)
    timing.time(case, variants, truths, config.load(["timing.budget_s=0.01"]).timing)
    timing.trace(case, variants, [1, 1], tmp_path / "trace.json.gz")
    phases = ["judge", "warm-up", "time", "recheck", "trace"]
    paths = list(itertools.product(["sigmoid_residual"], ["4x5x6"], ["eager", "fused"], phases))
    assert seen == {path[:depth] for path in paths for depth in range(1, 5)} and not stack
