"""Runs the CUDA source of generated epilogues on CPU tensors, so that its indices and barriers are tested in CI."""

import functools
import subprocess
from pathlib import Path

from fuselab.build import KERNELS, libraries
from fuselab.compiler import launch, source

# A vector access off its boundary stops the process, as it would stop a GPU.
FLAGS = ["-std=c++17", "-O1", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-gnu-unique", "-fsanitize=alignment"]


def use_for_generated_kernels(monkeypatch, folder):
    def compiled(text, *_):
        binary = folder / f"{len(list(folder.glob('*.so')))}.so"
        headers = [f"-I{Path(__file__).parent}", f"-I{KERNELS}"]
        text += '#include "cuda/common/batchnorm.cu"\n'
        whole = subprocess.check_output(["c++", *FLAGS, *headers, "-E", "-P", "-xc++", "-"], input=text, text=True)
        whole = whole.replace("<<<", " | emulated::Launch(")
        whole = whole.replace("stream_of(p)>>>(", "stream_of(p))(")
        command = ["c++", *FLAGS, "-fsanitize-undefined-trap-on-error", "-shared", "-fPIC", "-xc++", "-", "-o", binary]
        subprocess.run(command, input=whole, text=True, check=True)
        return binary

    monkeypatch.setattr(libraries, "generated", compiled)
    monkeypatch.setattr(launch, "_launchers", functools.cache(launch._launchers.__wrapped__))
    monkeypatch.setattr(launch, "translation_unit", lambda *args, cuda: source.translation_unit(*args, cuda=True))
