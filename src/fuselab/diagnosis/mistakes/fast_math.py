"""Functions that are computed by a GPU's approximate instructions, as nvcc's --use_fast_math has them."""

import functools
from collections.abc import Callable, Iterator

from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.operators import Call
from fuselab.pytorch import private

# Each sets y from x. The instructions are run themselves, since their errors are not specified bit for bit.
STATEMENTS = {
    "tanh": 'asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));',
    "exp": "y = __expf(x);",
    "log": "y = __logf(x);",
    "sin": "y = __sinf(x);",
    "cos": "y = __cosf(x);",
}


@functools.cache
def _kernel(name: str) -> Callable[[Tensor], Tensor]:
    body = f"float x = given, y; {STATEMENTS[name]} return y;"
    return private.elementwise_kernel(f"template <typename T> T fast_{name}(T given) {{ {body} }}")


def _approximately(name: str, call: Call) -> Tensor:
    return _kernel(name)(call.first.float()).double() if call.first.is_cuda else call()


def instructions(node: Node) -> Iterator[Hypothesis]:
    """Yields the approximate instruction for a node's function, if there is one."""
    if node.name in STATEMENTS:
        text = "{} uses the GPU's approximate instruction, as under --use_fast_math"
        yield node.mistake("approximation", text, functools.partial(_approximately, node.name))
