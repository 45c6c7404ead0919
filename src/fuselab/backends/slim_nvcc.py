"""Wraps nvcc for candidates' extensions: `python slim_nvcc.py HEADERS NVCC ARGUMENT...`.

Most of nvcc's time goes on torch::nn and pybind11, which torch/extension.h includes and a file of kernels seldom uses.
So a file is first compiled with HEADERS, whose torch/extension.h has tensors alone. If that fails it is compiled as
it is, and only those errors are shown.
"""

import re
import subprocess
import sys
from pathlib import Path

COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
# After a macro of the user's, or with torch's names in scope, the whole header may fail where the slim one passes.
INCLUDED_FIRST = re.compile(r"(?:\s*#include *<[^>\n]*>)*\s*#include *<torch/extension\.h>")
NEEDS_ALL = re.compile(r"(?i:pybind11)|\bpy::|torch::nn\b|using +namespace +torch\b")


def may_be_slim(source: str) -> bool:
    code = COMMENT.sub("", source)
    return bool(INCLUDED_FIRST.match(code)) and not NEEDS_ALL.search(code)


def main(headers: str, nvcc: str, *arguments: str) -> int:
    files = [Path(argument) for argument in arguments if argument.endswith(".cu")]
    if files and all(file.is_file() and may_be_slim(file.read_text(errors="replace")) for file in files):
        slim = subprocess.run([nvcc, f"-I{headers}", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if slim.returncode == 0:
            sys.stdout.buffer.write(slim.stdout)
            return 0
    return subprocess.run([nvcc, *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
