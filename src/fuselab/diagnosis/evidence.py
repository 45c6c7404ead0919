"""What a variant gave on each trial, and how far a mutant of the reference is from that."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.judge.policy import Trial
from fuselab.judge.storage import chunks, load
from fuselab.judge.subject import Results
from fuselab.judge.truth import KeptTensor, Truth, WrongResult
from fuselab.verdicts import Check, RelativeError, Result

LEEWAY = 4  # on the limits where the variant passed: the truth then stands in for its result, which was not kept
SAMPLE = 2**11  # values that are kept of each mutant's result
MOST_ROWS = 2**14


@functools.lru_cache(1)
def on_device(stored: KeptTensor, device: torch.device) -> Tensor:
    """Hundreds of mutants in a row are compared with one tensor. Whoever searches clears this afterwards."""
    return load(stored).to(device)


class Gap(NamedTuple):
    """Between a variant's tensor and a mutant's."""

    norm: float  # relative. A value that is finite in only one of them counts as wrong by its whole size
    element: float
    angle: float = 1.0  # what `norm` would be if the mutant were scaled to fit
    differing: float = 1.0  # the share of the elements that are beyond the limit

    def within(self, limit: RelativeError) -> bool:
        return self.norm <= limit.norm and self.element <= limit.element


FAR = Gap(math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Target:
    """A tensor on a trial, which the right mistakes reproduce."""

    trial: Trial
    check: Check
    stored: KeptTensor  # the variant's values, or the truth if it passed
    scale: float  # the norm that errors are relative to

    @property
    def result(self) -> Result:
        return self.check.result

    @property
    def limit(self) -> RelativeError:
        factor = LEEWAY if self.check.passed else 1
        return RelativeError(norm=factor * self.check.limit.norm, element=factor * self.check.limit.element)

    @property
    def size(self) -> int:
        return math.prod(self.stored.shape)

    def sample(self, values: Tensor | None = None) -> Tensor:
        """Some of its values, or the same of another tensor's. The stride is odd, so that it meets every lane."""
        flat = (load(self.stored) if values is None else values).reshape(-1)
        return flat[:: self.size // SAMPLE | 1].cpu().double()

    def gap(self, results: Results | None, to: Tensor | None = None) -> Gap:
        """To the variant's values, unless others are given. All values that fp32 cannot hold count as one."""
        if results is None or self.result not in results or results[self.result].shape != self.stored.shape:
            return FAR
        theirs, rms, element = results[self.result], self.scale / math.sqrt(self.size), 0.0
        sums = theirs.new_zeros(6, dtype=torch.float64)
        mine = on_device(self.stored, theirs.device) if to is None else to
        for a, b in zip(chunks(mine), chunks(theirs), strict=True):
            a, b = a.double(), b.double()
            fits_a, fits_b = a.float().isfinite(), b.float().isfinite()
            a, b = (torch.where(fits_a & fits_b, side / rms, 0) for side in (a, b))
            error = (a - b).abs()
            share = (error / (a.abs() + 1)).masked_fill_(fits_a != fits_b, math.inf)
            counts = (fits_a != fits_b).sum(), (share > self.check.limit.element).sum()
            sums += torch.stack([error @ error, a @ a, a @ b, b @ b, *counts])
            element = max(element, share.max().item())
        errors, aa, ab, bb, lost, differing = (sums / self.size).tolist()
        angle = math.sqrt(max(0, aa - ab * ab / bb) + lost) if bb else 1.0
        return Gap(math.sqrt(errors + lost), element, angle, differing)

    def cancels_like(self, mutated: Tensor, usual: Tensor, rows_of: Callable[[Tensor], Tensor | None]) -> bool | None:
        """A variance that cancels scales its row, each by another factor. None if the rows cannot be seen."""
        mine = on_device(self.stored, usual.device)
        a, b, whole = map(rows_of, ((mine - usual).nan_to_num(0, 0, 0), (mutated - usual).nan_to_num(0, 0, 0), usual))
        if a is None or b is None or whole is None or (rows := (a != 0).any(1) & (b != 0).any(1)).sum() < 2:
            return None
        sizes = (a.norm(dim=1) / whole.norm(dim=1))[rows][:MOST_ROWS]
        parallel = torch.cosine_similarity(a, b, eps=1e-150)[rows].abs().median() > 0.7
        return bool(parallel and sizes.quantile(0.75) > 1.5 * sizes.quantile(0.25))


def targets_of(wrong: WrongResult, truths: Sequence[Truth]) -> list[Target]:
    """In the order of the checks, and so outputs before buffers. A failed one whose result was not kept is left out."""
    by_name = {truth.trial.name: truth for truth in truths}
    kept = {trial.name: results for trial, results in {wrong.truth.trial: wrong.results, **wrong.later}.items()}
    targets = []
    for check in wrong.checks:
        truth = by_name[check.trial].tensors[check.result]
        stored = truth if check.passed else kept.get(check.trial, {}).get(check.result)
        if stored and math.prod(stored.shape) and "complex" not in stored.dtype:
            scale = stored.norm if stored.norm > 1e-100 else truth.norm if truth.norm > 1e-100 else 1.0
            targets.append(Target(by_name[check.trial].trial, check, stored, scale))
    return targets
