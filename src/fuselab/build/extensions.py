"""Has a candidate build its C++ and CUDA extensions in a folder of its own, with torch's header precompiled."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fuselab.build import libraries
from fuselab.pytorch import private

LINE_NUMBERS = "-lineinfo"  # for compute-sanitizer; it does not change the machine code
HUGE_PAGES = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864"  # a compiler fills gigabytes, a fault a page
HEADER = "torch/extension.h"
DEVICE_PASS_HEADERS = Path(__file__).with_name("device_pass")
_unlocked: set[Path] = set()


def _add_nvcc_flag(flag: str) -> None:
    """Gives nvcc a flag that is no part of its command, so ninja does not build again for the lack of it."""
    os.environ["NVCC_APPEND_FLAGS"] = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} {flag}".strip()


def settle_in(folder: Path) -> None:
    """Makes this process work and build in that folder."""
    os.chdir(folder)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    _add_nvcc_flag(LINE_NUMBERS)
    os.environ.setdefault("GLIBC_TUNABLES", HUGE_PAGES)  # only a program that starts from now on reads it


def prefer_headers(headers: Path) -> None:
    """Makes this process's compilers look in that folder before they look among torch's headers."""
    os.environ["CPATH"] = os.pathsep.join(filter(None, [str(headers), os.environ.get("CPATH")]))


def shorten_the_device_pass() -> None:
    """Makes this process's nvcc skip most of torch's header in its pass for the GPU. A build may fail for that."""
    _add_nvcc_flag(f"-I{DEVICE_PASS_HEADERS}")


def build_folder() -> Path:
    """The folder that this process has settled in."""
    return Path(os.environ["TORCH_EXTENSIONS_DIR"])


@contextmanager
def building() -> Iterator[None]:
    """Goes back to the build folder, and locks it while a candidate is set up."""
    folder = build_folder()
    os.chdir(folder)
    libraries.make_tools_findable()
    with FileLock(folder / "building"):
        if folder not in _unlocked:
            _unlocked.add(folder)
            for stale in folder.rglob("lock"):  # torch's own: left by a killed build, it would block for ever
                stale.unlink()
        yield


def precompile_header(headers: Path, *, optimised: bool) -> None:
    """Precompiles torch's header for the host's compiler, with the flags that torch gives it, and -O3 if `optimised`.

    GCC tries each file in the folder HEADER.gch, and reads the header itself if none fits its flags. The header beside
    that folder leads on to torch's own, for that case and for a file that includes it twice. The macro for the
    extension's name is neither defined nor undefined here, since GCC would then refuse the result for any other name.
    """
    binary = headers / f"{HEADER}.gch" / ("optimised" if optimised else "plain")
    binary.parent.mkdir(parents=True, exist_ok=True)
    libraries.make_tools_findable()
    with FileLock(headers / f"{binary.name}.lock"), tempfile.TemporaryDirectory(dir=headers) as scratch:
        if binary.exists():
            return
        source = Path(scratch, "header.cpp")
        source.write_text(f"#include <{HEADER}>\n")
        flags = ["-xc++-header"]
        private.write_ninja_file(Path(scratch, "build.ninja"), source, [*flags, "-O3"] if optimised else flags)
        subprocess.run(["ninja", "header.o"], cwd=scratch, check=True, capture_output=True)
        source.write_text(f"#include_next <{HEADER}>\n")
        source.replace(headers / HEADER)
        Path(scratch, "header.o").replace(binary)
