"""fuselab: which GPU and CPU kernels are right, which are fast, and why."""

from importlib import import_module
from typing import Any

__all__ = ["Judge"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imports `Judge` on its first use. `import fuselab.nn` runs this file too, and must not load Hydra or pandas."""
    if name == "Judge":
        return import_module("fuselab.pipelines.judge").Judge
    raise AttributeError(f"module 'fuselab' has no attribute {name!r}")
