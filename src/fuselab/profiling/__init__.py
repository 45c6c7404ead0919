"""Asks other tools about a call: the profiler, Nsight, the compiler, the GPU's driver and Linux's scheduler."""

import re

from fuselab.text import printable


def range_label(name: object) -> str:
    """Makes a name fit for a range.

    The profiler takes only ASCII, and does not escape it in its JSON. ncu puts colons between a range's fields.
    """
    in_ascii = printable(str(name)).encode("ascii", "backslashreplace").decode()
    return re.sub(r'["\\:]', "_", in_ascii)
