"""Lets the main process refer to a function whose module imports torch, without importing that module.

Import the real module under `TYPE_CHECKING` and a LazyModule otherwise, so that type checkers and editors follow it.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class LazyFunction:
    """Stands for a function. It can be pickled, and imports the function's module when it is called."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return resolve_name(self.name)(*args, **kwargs)


@dataclass(frozen=True)
class LazyModule:
    """Stands for a module, and gives a LazyFunction for each attribute."""

    name: str

    def __getattr__(self, function: str) -> LazyFunction:
        return LazyFunction(f"{self.name}:{function}")
