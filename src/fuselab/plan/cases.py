"""The plan of one case."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace

from fuselab.spec.cases import Case
from fuselab.spec.terms import BASELINE
from fuselab.variants import Variant
from fuselab.verdicts import HALF_TYPES
from fuselab.verdicts.endings import Ending


@dataclass(frozen=True)
class CasePlan:
    """A case, with the variants to run in it, and the endings of those that cannot run."""

    case: Case
    variants: tuple[Variant, ...]
    ended: tuple[tuple[Variant, Ending], ...] = ()
    baseline: Variant | None = None  # it is timed beside the others, even where it has its row already

    @classmethod
    def of(cls, case: Case, variants: Iterable[Variant], obstacle: Callable[[Variant], Ending | None]) -> "CasePlan":
        """Plans the variants in a case, less those that have an obstacle."""
        planned = cls(case, tuple(_in_class_of(case, variant) for variant in variants)).without(obstacle)
        return replace(planned, baseline=next((one for one in planned.variants if one.name == BASELINE), None))

    @property
    def keys(self) -> list[str]:
        """The keys of all its rows."""
        return [self.case.key_of(variant.name) for variant in (*self.variants, *(one for one, _ in self.ended))]

    def without(self, obstacle: Callable[[Variant], Ending | None]) -> "CasePlan":
        """Ends the variants that have an obstacle."""
        running = []
        ended = list(self.ended)
        for variant in self.variants:
            if ending := obstacle(variant):
                ended.append((variant, ending))
            else:
                running.append(variant)
        return replace(self, variants=tuple(running), ended=tuple(ended))

    def ended_by(self, ending: Ending | None) -> "CasePlan":
        """Ends all the variants that would still run, if there is an ending."""
        return self.without(lambda _: ending)

    def only(self, keys: Container[str]) -> "CasePlan":
        """Narrows it to the rows with those keys."""
        variants = tuple(variant for variant in self.variants if self.case.key_of(variant.name) in keys)
        ended = tuple((variant, ending) for variant, ending in self.ended if self.case.key_of(variant.name) in keys)
        return replace(self, variants=variants, ended=ended)


def _in_class_of(case: Case, variant: Variant) -> Variant:
    """Puts a variant that has no half type of its own into that of the case, if the case has one."""
    variant = variant.for_models_in(case.model_type)
    if case.half_type and variant.precision not in HALF_TYPES:
        return replace(variant, precision=case.half_type)
    return variant
