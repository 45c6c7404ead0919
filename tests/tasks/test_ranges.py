import itertools

import nvtx

from cases import built_in_case, truths_of
from fuselab.spec import config
from fuselab.tasks import judging, timing, tracing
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
    case, variants = built_in_case(shape=(4, 5, 6)), [VARIANTS["eager"], VARIANTS["fused"]]
    truths = truths_of(case, tmp_path)
    seen.clear()
    for variant in variants:
        judging.judge(case, variant, truths)
    timing.time(case, variants, truths[0], config.load(["timing.budget_s=0.01"]).timing)
    tracing.trace(case, variants, [1, 1], tmp_path / "trace.json.gz")
    phases = ["judge", "warm-up", "time", "recheck", "trace"]
    paths = list(itertools.product(["sigmoid_residual"], ["4x5x6"], ["eager", "fused"], phases))
    assert seen == {path[:depth] for path in paths for depth in range(1, 5)} and not stack
