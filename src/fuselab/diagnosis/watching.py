"""Calls a contender once, and sketches each value that it computes, with the line of its code that did.

An operator is seen by a dispatch mode. A kernel of its own is not, however it is launched, but it shows as a tensor
that has changed with no operator to account for it.
"""

import functools
import linecache
import re
import sys
import sysconfig
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselab.diagnosis.operators import name_of
from fuselab.diagnosis.sketch import Sketch, sketch_of
from fuselab.judge.contender import Instance
from fuselab.judge.distance import identical
from fuselab.judge.local_rig import poisoned_memory
from fuselab.judge.storage import sample_of
from fuselab.judge.subject import Setup
from fuselab.pytorch import private
from fuselab.pytorch.flags import without_compiling
from fuselab.pytorch.tensors import leaves, share_memory
from fuselab.verdicts.findings import SourceLine

# These allocate or move values, and compute none.
NO_ARITHMETIC = re.compile(r"empty|zero|ones|full|^fill|clone|copy|view|^cat|stack|pad|repeat|^index_select|im2col")
LIBRARIES = re.compile(r"/(torch|triton|numpy)/|^<")
OWN_FOLDER = str(Path(__file__).parents[1])
MOST_WATCHED = 8  # the latest tensors, which a kernel may yet write
MOST_LOOKS = 5000  # at those, after which a loop's further values go unseen
SAMPLE = 2**10


class Value(NamedTuple):
    """A tensor that the contender computed from its input."""

    sketch: Sketch
    line: SourceLine | None
    operator: str  # empty for a kernel of its own
    operands: frozenset[int] = frozenset()  # the numbers of the values that an operator read; a kernel's are not known


@functools.cache
def _is_contenders(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return not (is_standard or file.startswith(OWN_FOLDER) or LIBRARIES.search(file))


def _line_of(frame: FrameType) -> SourceLine:
    file, number = frame.f_code.co_filename, frame.f_lineno
    return SourceLine(Path(file).name, number, linecache.getline(file, number).strip())


def _caller_of(frame: FrameType) -> FrameType | None:
    """Finds the contender's frame that led to this one, perhaps through a library, as Triton calls a grid function."""
    for caller, _ in traceback.walk_stack(frame.f_back):
        if _is_contenders(caller.f_code.co_filename):
            return caller
        if caller.f_code.co_filename.startswith(OWN_FOLDER):
            break
    return None


def _sample(x: Tensor) -> Tensor:
    return sample_of(x, SAMPLE).clone()


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class _Watcher(private.DispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.values: list[Value] = []
        self.line: SourceLine | None = None
        # The memory whose contents depend on the input, with the numbers of the values that it holds.
        self.live: dict[int, frozenset[int]] = dict.fromkeys(map(_address, inputs), frozenset())
        self.watched: deque[tuple[Tensor, Tensor]] = deque(maxlen=MOST_WATCHED)  # each with a sample of its values
        self.looks = 0

    def look_for_writes(self) -> None:
        """Notes each watched tensor that a kernel has written."""
        self.looks += 1
        if self.looks > MOST_LOOKS:
            return
        for place, (x, before) in enumerate(list(self.watched)):
            now = _sample(x)
            if not identical(now, before):
                self.watched[place] = x, now
                self._add(x, Value(sketch_of(x), self.line, operator=""))

    def _add(self, x: Tensor, value: Value) -> None:
        self.live[_address(x)] = frozenset([len(self.values)])
        self.values.append(value)

    def _note(self, x: Tensor, operator: str, operands: frozenset[int] | None) -> None:
        """Follows an operator's result. `operands` is None if it does not depend on the input."""
        is_real = x.is_floating_point()
        if is_real:
            others = [(other, sample) for other, sample in self.watched if not share_memory(other, x)]
            self.watched = deque([*others, (x, _sample(x))], maxlen=MOST_WATCHED)
        if operands is None:
            self.live.pop(_address(x), None)
        elif is_real and not NO_ARITHMETIC.search(operator) and self.looks <= MOST_LOOKS:
            self._add(x, Value(sketch_of(x), self.line, operator, operands))
        else:
            self.live[_address(x)] = operands

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.look_for_writes()
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        addresses = [_address(x) for x in leaves((args, kwargs)) if x.layout == torch.strided]
        read = [self.live[address] for address in addresses if address in self.live]
        for x in leaves(result)[:1]:
            if x.layout == torch.strided and x.numel():
                self._note(x, name_of(func), frozenset().union(*read) if read else None)
        return result

    def follow(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        """Is Python's trace function. It looks for writes after each line of the contender's."""
        if not _is_contenders(frame.f_code.co_filename):
            return None
        with private.without_dispatch_modes():
            self.look_for_writes()
        current = _caller_of(frame) if event == "return" else frame
        if current:
            self.line = _line_of(current)
        return self.follow


def values_of(instance: Instance, setup: Setup) -> list[Value]:
    """Makes one call on the setup's inputs, and lists the values that it computes, in order."""
    instance()  # it may build, or autotune
    instance.restore(setup)
    watcher = _Watcher(leaves(instance.inputs))
    debuggers = sys.gettrace()
    with instance.watched(), without_compiling(), poisoned_memory(), watcher:
        sys.settrace(watcher.follow)
        try:
            instance.call()
        finally:
            sys.settrace(debuggers)
    return watcher.values
