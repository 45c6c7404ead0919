"""Cuts torch's headers down to what one candidate names. nvcc parses them three times for each file.

They only leave declarations out. Code that needs one of those fails to compile, and is built again with torch's own.
"""

import re
from pathlib import Path

import torch

STAND_INS = Path(__file__).with_name("stand_ins")
TORCHS_HEADERS = Path(torch.__file__).with_name("include")
LISTS_OF_OPERATORS = ("ATen/Functions.h", "ATen/NativeFunctions.h")
OPERATOR = re.compile(r"^#include <ATen/ops/(\w+?)(?:_native)?\.h>\n", re.M)
OVERLOAD = re.compile(r"(_symint)?(_outf?|_)?$")  # as in add_out and relu_, which are in their operator's header
PER_OPERATOR = "-DAT_PER_OPERATOR_HEADERS"  # torch's other headers then include the operators that they use


def _operators_named_in(text: str) -> set[str]:
    """Lists every word, however it is used: a call of `relu(x)` finds torch's by its argument's namespace."""
    words = set(re.findall(r"\w+", text))
    return words | {OVERLOAD.sub("", word) for word in words}


def _with_named_operators(header: str, text: str) -> str:
    """Removes the operators from a header that neither the text nor the header's own code names."""
    named = _operators_named_in(text) | _operators_named_in(OPERATOR.sub("", header))
    return OPERATOR.sub(lambda line: line[0] if line[1] in named else "", header)


def write(folder: Path, text: str) -> list[str]:
    """Writes the headers for a candidate's text into that folder, and returns the flags that make a compiler use them.

    A header that is already there keeps its date, or ninja would build again.
    """
    for name in LISTS_OF_OPERATORS:
        slim = _with_named_operators((TORCHS_HEADERS / name).read_text(), text)
        path = folder / name
        if not (path.is_file() and path.read_text() == slim):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(slim)
    return [PER_OPERATOR, f"-I{folder}", f"-I{STAND_INS}"]
