"""What a contender gave on each trial, and how far a mutant of the reference is from that."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.judge.passes import Results
from fuselab.judge.policy import Trial
from fuselab.judge.storage import chunks, load, load_on, sample_of
from fuselab.judge.truth import KeptTensor, Truth, WrongResult
from fuselab.verdicts import Check, RelativeError, Result

LEEWAY = 4  # on the limits where the contender passed: the truth then stands in for its result, which was not kept
SAMPLE = 2**11  # values that are kept of each mutant's result
MOST_ROWS = 2**14  # that are looked at for the pattern of a variance that cancels
PARALLEL_COSINE = 0.7  # two rows of errors are alike from this on
UNEVEN_RATIO = 1.5  # of the upper to the lower quartile of the rows' errors, from which no one factor explains them
TINY_NORM = 1e-100  # a tensor with a smaller norm counts as all zeros
TINY_LENGTH = 1e-150  # stands in for a length of zero in a cosine


def finite_or_zero(values: Tensor) -> Tensor:
    """Replaces each NaN and infinity by 0."""
    return values.nan_to_num(nan=0, posinf=0, neginf=0)


@functools.lru_cache(1)
def on_device(stored: KeptTensor, device: torch.device) -> Tensor:
    """Loads a tensor once for the hundreds of mutants that are compared with it. The search clears this at its end."""
    return load_on(stored, device)


class Gap(NamedTuple):
    """How far a mutant's tensor is from the contender's."""

    norm: float  # relative. A value that is finite in only one of them counts as wrong by its whole size
    element: float
    angle: float = 1.0  # what `norm` would be if the mutant were scaled to fit
    differing: float = 1.0  # the share of the elements that are beyond the limit

    def within(self, limit: RelativeError) -> bool:
        return self.norm <= limit.norm and self.element <= limit.element


FAR = Gap(math.inf, math.inf)  # from a mutant that cannot run, or that lacks the tensor


@dataclass(frozen=True, eq=False)
class Target:
    """One of the contender's results on one trial, which the right mistakes reproduce."""

    trial: Trial
    check: Check
    stored: KeptTensor  # the contender's values, or the truth if it passed
    scale: float  # the norm that errors are relative to

    @property
    def result(self) -> Result:
        return self.check.result

    @property
    def limit(self) -> RelativeError:
        """How far from it a mutant may be."""
        factor = LEEWAY if self.check.passed else 1
        return RelativeError(norm=factor * self.check.limit.norm, element=factor * self.check.limit.element)

    @property
    def size(self) -> int:
        return math.prod(self.stored.shape)

    def sample(self, values: Tensor | None = None) -> Tensor:
        """Takes some of its values, or those at the same places in another tensor."""
        return sample_of(load(self.stored) if values is None else values, SAMPLE).cpu().double()

    def sampled_places(self) -> Tensor:
        """The flat indices of the values that `sample` takes."""
        return torch.arange(0, self.size, (self.size // SAMPLE) | 1)

    def gap(self, results: Results | None, to: Tensor | None = None) -> Gap:
        """Measures how far a mutant's results are from the contender's values, or from `to` if that is given.

        All values that fp32 cannot hold count as equal.
        """
        if results is None or self.result not in results or results[self.result].shape != self.stored.shape:
            return FAR
        mutated = results[self.result]
        wanted = on_device(self.stored, mutated.device) if to is None else to
        rms = self.scale / math.sqrt(self.size)
        sums = mutated.new_zeros(6, dtype=torch.float64)
        element = 0.0
        for a, b in zip(chunks(wanted), chunks(mutated), strict=True):
            a, b = a.double(), b.double()
            fits_a = a.float().isfinite()
            fits_b = b.float().isfinite()
            only_one_fits = fits_a != fits_b
            a, b = (torch.where(fits_a & fits_b, side / rms, 0) for side in (a, b))
            error = (a - b).abs()
            share = (error / (a.abs() + 1)).masked_fill_(only_one_fits, math.inf)
            beyond_limit = share > self.check.limit.element
            sums += torch.stack([error @ error, a @ a, a @ b, b @ b, only_one_fits.sum(), beyond_limit.sum()])
            element = max(element, share.max().item())
        squared_error, aa, ab, bb, lost, differing = (sums / self.size).tolist()
        angle = math.sqrt(max(0, aa - ab * ab / bb) + lost) if bb else 1.0
        return Gap(norm=math.sqrt(squared_error + lost), element=element, angle=angle, differing=differing)

    def cancels_like(self, mutated: Tensor, usual: Tensor, rows_of: Callable[[Tensor], Tensor | None]) -> bool | None:
        """True if its error has the pattern of a variance that cancels: each row is scaled, and each by another factor.

        `usual` is the result without that mistake, and `mutated` with it. None if the rows cannot be seen.
        """
        seen = rows_of(finite_or_zero(on_device(self.stored, usual.device) - usual))
        predicted = rows_of(finite_or_zero(mutated - usual))
        whole = rows_of(usual)
        if seen is None or predicted is None or whole is None:
            return None
        affected = (seen != 0).any(1) & (predicted != 0).any(1)
        if affected.sum() < 2:
            return None
        sizes = (seen.norm(dim=1) / whole.norm(dim=1))[affected][:MOST_ROWS]
        cosines = torch.cosine_similarity(seen, predicted, eps=TINY_LENGTH)[affected]
        is_parallel = cosines.abs().median() > PARALLEL_COSINE
        return bool(is_parallel and sizes.quantile(0.75) > UNEVEN_RATIO * sizes.quantile(0.25))


def targets_of(wrong: WrongResult, truths: Sequence[Truth]) -> list[Target]:
    """Makes a target of each check, in their order, and so outputs before buffers.

    A failed check whose result was not kept is left out.
    """
    by_name = {truth.trial.name: truth for truth in truths}
    kept = {trial.name: results for trial, results in {wrong.truth.trial: wrong.results, **wrong.later}.items()}
    targets = []
    for check in wrong.checks:
        truth = by_name[check.trial].tensors[check.result]
        stored = truth if check.passed else kept.get(check.trial, {}).get(check.result)
        if stored and math.prod(stored.shape) and "complex" not in stored.dtype:
            scale = next((norm for norm in (stored.norm, truth.norm) if norm > TINY_NORM), 1.0)
            targets.append(Target(by_name[check.trial].trial, check, stored, scale))
    return targets
