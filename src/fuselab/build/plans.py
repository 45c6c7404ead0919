"""Asks on a CPU how the tuned CUDA GEMM would compute a problem, and forces its choice on a GPU.

The enums and structs are those of plan.h, schedule.h and cost_model.h in kernels/cuda/tuned, which explain the fields.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_bool, c_double, c_int, c_int64
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from fuselab.build import libraries

HOPPER_SMS = 132  # of an H100 SXM or an H200


class ElementType(IntEnum):
    """The type of the operands and of the output. bf16 and fp16 are planned alike."""

    FLOAT32 = 0
    HALF = 1


class EpilogueKind(IntEnum):
    """What the epilogue needs beside a value and its place."""

    ELEMENTWISE = 0
    STATISTICS = 1
    NORMALISING = 2
    GATE = 3
    UNPAIRED_GATE = 4


class Method(IntEnum):
    """Which kernel runs, and on which operands."""

    SMALL = 0
    TILES = 1
    SWAPPED = 2
    WHOLE_BATCH = 3


class Config(NamedTuple):
    """What is chosen. The small kernel has no tiles."""

    method: Method
    tile_rows: int = 0
    k_splits: int = 0


def _fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Descriptor(ctypes.Structure):
    """All that the choice depends on. A layout is 1 for a transposed operand."""

    _fields_ = (
        *_fields(c_int64, "m n k"),
        *_fields(c_int, "matrices operand_type output_type x_layout weight_layout epilogue sm_count"),
        *_fields(c_bool, "x_aligned whole_batch_refused"),
    )


class Schedule(ctypes.Structure):
    """How the output is cut into work items."""

    _fields_ = (
        *_fields(c_int, "tile_rows k_splits cluster down across steps matrices blocks band"),
        *_fields(c_bool, "swapped whole_batch"),
    )


class Work(ctypes.Structure):
    """One work item: a range of the steps of one tile."""

    _fields_ = _fields(c_int, "tile k_split matrix row feature first_step steps")


class SmallGrid(ctypes.Structure):
    """The small kernel's grid."""

    _fields_ = _fields(c_int, "blocks groups shares rounds")


class Plan(ctypes.Structure):
    """A config, worked out for one descriptor."""

    _fields_ = (*_fields(c_int, "method tile_rows k_splits"), ("schedule", Schedule), ("small_grid", SmallGrid))

    @property
    def config(self) -> Config:
        """Its first three fields."""
        return Config(Method(self.method), self.tile_rows, self.k_splits)


class CostModel(ctypes.Structure):
    """The cost model's constants."""

    _fields_ = _fields(
        c_double,
        "step step_per_row epilogue epilogue_per_row reduction reduction_per_row staging_per_row bytes_per_ns "
        "second_pass cooperative_launch exchange exchange_per_tile waiting_percent x_values_per_ns "
        "half_step half_step_per_row hand_over_per_row",
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = libraries.plans()
    library.cost_of_plan.restype = c_int64
    library.has_second_pass.restype = c_bool
    return library


def describe(
    batch: int,
    in_features: int,
    out_features: int,
    *,
    element: ElementType = ElementType.FLOAT32,
    epilogue: EpilogueKind = EpilogueKind.ELEMENTWISE,
    x_transposed: bool = False,
    weight_transposed: bool = False,
    matrices: int = 1,
    sm_count: int = HOPPER_SMS,
) -> Descriptor:
    """Describes a product whose x starts on a 16-byte boundary, as a new tensor does."""
    line_of_x = batch if x_transposed else in_features
    return Descriptor(
        m=batch,
        n=out_features,
        k=in_features,
        matrices=matrices,
        operand_type=element,
        output_type=element,
        x_layout=x_transposed,
        weight_layout=weight_transposed,
        epilogue=epilogue,
        sm_count=sm_count,
        x_aligned=line_of_x % 4 == 0,
    )


def cost_model() -> CostModel:
    """Returns a copy of the constants that the kernel is built with."""
    model = CostModel()
    _library().get_cost_model(byref(model))
    return model


def candidates(descriptor: Descriptor) -> list[Plan]:
    """Lists every plan that can compute the problem."""
    count = _library().list_plans(byref(descriptor), None, 0)
    plans = (Plan * count)()
    _library().list_plans(byref(descriptor), plans, count)
    return list(plans)


def cost_ns(descriptor: Descriptor, plan: Plan, model: CostModel) -> int:
    """Predicts a plan's time, without what all plans pay."""
    if plan.method == Method.SMALL:
        raise ValueError("the cost model does not cover the small kernel")
    return _library().cost_of_plan(byref(descriptor), byref(plan), byref(model))


def choose(descriptor: Descriptor, model: CostModel | None = None) -> Plan:
    """Returns the plan that the kernel takes, or would take with other constants."""
    plan = Plan()
    _library().choose_plan(byref(descriptor), byref(model or cost_model()), byref(plan))
    return plan


def has_second_pass(descriptor: Descriptor, plan: Plan) -> bool:
    """True if the plan's GEMM leaves it to another kernel to normalise y, or to join a gate's sides."""
    return _library().has_second_pass(byref(descriptor), byref(plan))


def work_items(schedule: Schedule) -> list[Work]:
    """Lists a schedule's work items. Block b takes items b, b + blocks, and so on."""
    count = schedule.matrices * schedule.down * schedule.across * schedule.cluster * schedule.k_splits
    items = (Work * count)()
    _library().list_work(byref(schedule), items)
    return list(items)


@contextmanager
def forced(config: Config, device: torch.device) -> Iterator[None]:
    """Within this, the tuned GEMM on that GPU takes the config in this thread's calls, whatever its epilogue.

    A call for which the config is no candidate raises ValueError. It cannot be nested.
    """
    force_config = libraries.exported_by("tuned", device).force_config
    force_config((c_int * 3)(*config))
    try:
        yield
    finally:
        force_config(None)
