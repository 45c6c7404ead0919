"""Presents a variant to the judge, as a contender."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from fuselab.judge.contender import Contender
from fuselab.runtime import heartbeat
from fuselab.variants import Variant


@dataclass(frozen=True, kw_only=True)
class WorkerContender(Contender):
    """A contender in a worker. It tells the main process what it is doing, which decides the time limit and blame."""

    compiles: bool = False  # on its first call

    def building(self) -> AbstractContextManager[object]:
        return heartbeat.building(self.name)

    def calling(self, *, first: bool, timed: bool) -> AbstractContextManager[object]:
        if first and self.compiles:
            return heartbeat.building(self.name)
        return heartbeat.calling(self.name) if timed else heartbeat.calling_or_building(self.name)

    def building_s(self) -> float:
        return heartbeat.current.building_s

    def forgive(self) -> None:
        heartbeat.current.post(heartbeat.Activity.HARNESS)


def built_in_contender(variant: Variant) -> WorkerContender:
    """Makes the contender of one of fuselab's own variants."""
    return WorkerContender(
        name=variant.name,
        precision=variant.precision,
        make=variant.make,
        takes_poison=not variant.uses_dynamo,
        compiles=variant.compiles,
    )
