"""A closer look at a variant that has been found wrong."""

import torch

from fuselab.judge import Truth
from fuselab.judge.compare import load_truth
from fuselab.judge.trials import TIMED, materialise
from fuselab.records import Autopsy
from fuselab.variants import Variant
from fuselab.variants.instance import Instance
from fuselab.workloads import Case

MAP_ROWS, MAP_COLUMNS = 24, 56
FARTHEST = 9  # in powers of ten, either side of the limit
TOLERANCE = 1e-4


def _error_map(case: Case, variant: Variant, truth: Truth) -> list[list[float]]:
    output = Instance(variant, *materialise(case, truth.trial))()
    exact = load_truth(truth.files["output"]).to(output.device)
    allowed = truth.limits[variant.precision]["output"].element * (exact.abs() + exact.square().mean().sqrt())
    decades = ((output - exact).abs() / allowed).log10().nan_to_num(FARTHEST).clamp(-FARTHEST, FARTHEST)
    patches = min(MAP_ROWS, len(decades)), min(MAP_COLUMNS, decades.shape[1])
    return torch.nn.functional.adaptive_max_pool2d(decades[None], patches)[0].round(decimals=1).tolist()


def _passes_allclose(case: Case, variant: Variant) -> bool:
    model, x = materialise(case, TIMED, default_parameters=True)
    return torch.allclose(Instance(variant, model, x)().float(), model(x), TOLERANCE, TOLERANCE)


def autopsy(case: Case, variant: Variant, exposing: Truth) -> Autopsy:
    return Autopsy(
        trial=exposing.trial.name,
        error_map=tuple(map(tuple, _error_map(case, variant, exposing))),
        passes_allclose=_passes_allclose(case, variant),
    )
