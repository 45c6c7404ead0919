"""Which of CUDA, Triton, C++ and PyTorch computes a product, and what happens where ours cannot be had."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fuselab.nn
from fuselab.build import KERNELS, libraries
from fuselab.build.cache import cache_folder
from fuselab.nn import dispatch, rule
from profiled import launches


@pytest.mark.parametrize(
    ("capability", "nvcc", "triton", "expected"),
    [
        (90, "cuda_13.0", True, "HOPPER"),
        (90, "cuda_12.5", False, "HOPPER"),
        (90, "cuda_12.4", True, "TRITON"),
        (90, None, True, "TRITON"),
        (90, None, False, None),
        (80, "cuda_13.0", True, "TRITON"),
        (100, "cuda_13.0", True, "TRITON"),
        (80, None, False, None),
        (86, "cuda_13.0", True, None),
        (120, "cuda_13.0", True, None),
    ],
)
def test_the_library_for_a_gpu(monkeypatch, capability, nvcc, triton, expected):
    monkeypatch.setattr(rule, "capability_of", lambda _: capability)
    monkeypatch.setattr(rule, "find_spec", lambda _: triton)
    monkeypatch.setattr(libraries, "nvcc_version", lambda: nvcc)
    with pytest.warns(match="no nvcc 12.5") if capability == 90 and expected != "HOPPER" else nullcontext():
        assert rule.kernels_of.__wrapped__(torch.device("cuda")) == (expected and rule.Kernels[expected])


@pytest.mark.parametrize("shape", [(1, 768, 768), (4096, 16, 16), (1000, 256, 1), (1000, 3, 256)], ids=str)
def test_small_and_skinny_shapes_go_to_pytorch(device, shape, no_grad):
    layer, x = fuselab.nn.Linear(*shape[1:], device=device), torch.ones(shape[:2], device=device)
    assert launches(lambda: layer(x)) == 0


def cpu_is_one_of_ours():
    about = Path("/proc/cpuinfo").read_text()
    return "AuthenticAMD" in about and "avx512f" in about


@pytest.mark.parametrize(
    ("count", "shape", "even"),
    [
        (2, (512, 576, 576), True),
        (2, (1500, 384, 384), True),
        (2, (4096, 256, 128), True),
        (16, (4608, 768, 768), True),
        (16, (512, 768, 768), False),
        (2, (25, 4096, 130), False),
    ],
    ids=str,
)
def test_a_shape_is_ours_on_the_cpu_if_the_threads_can_share_it_evenly(threads, count, shape, even):
    threads(count)
    objection = rule.objection(rule.Product(*shape, matrices=1), torch.device("cpu"))
    assert (objection is None) == (even and cpu_is_one_of_ours())


@pytest.mark.parametrize(
    ("shape", "fused_is_ours"),
    [((512, 1024, 1024), True), ((4096, 64, 2048), True), ((128, 256, 256), True), ((512, 8192, 1024), False)],
    ids=str,
)
def test_on_intels_processors_only_a_product_with_an_epilogue_is_ours(shape, fused_is_ours):
    def is_ours(**more):
        product = rule.Product(*shape, matrices=1, **more)
        return not rule.library().objection_to_product_on_cpu(ctypes.byref(product), 2, ctypes.c_bool(False))

    assert not is_ours()
    assert is_ours(has_epilogue=True) == fused_is_ours
    assert is_ours(has_epilogue=True, indirect=True) == (shape == (4096, 64, 2048))


def test_a_large_shape_is_ours_on_the_devices_where_we_are_faster(device, no_grad):
    if device == "cpu":
        faster, out = cpu_is_one_of_ours(), 256 * torch.get_num_threads()
    else:
        faster, out = torch.cuda.get_device_capability() in ((8, 0), (9, 0), (10, 0), (10, 3)), 8192
    layer, x = fuselab.nn.Linear(1024, out, device=device), torch.ones(1024, 1024, device=device)
    layer(x)
    assert launches(lambda: layer(x)) == faster


def test_the_setting_is_read_at_each_call(pair, x, monkeypatch):
    plain, ours = pair
    ours(x)  # a process's first product also tries the library
    for value, count in (("always", 3), ("never", 0), ("auto", 0), ("", 0), ("always", 3)):
        monkeypatch.setenv("FUSELAB_KERNELS", value)
        assert launches(lambda: ours(x.requires_grad_()).sum().backward()) == count
    monkeypatch.setenv("FUSELAB_KERNELS", "never")
    assert torch.equal(ours(x), plain(x))


def test_never_leaves_even_the_largest_product_to_pytorch(device, monkeypatch):
    monkeypatch.setenv("FUSELAB_KERNELS", "never")
    x = torch.empty(4096, 4096, device=device)
    assert not rule.takes_large_products(x.device) and not dispatch.load().takes_fused(x, x)


@pytest.mark.parametrize("value", ["Always", "1", "never "])
def test_any_other_setting_is_an_error(pair, x, value, monkeypatch):
    pair[1](x)
    monkeypatch.setenv("FUSELAB_KERNELS", value)
    for call in (lambda: pair[1](x), rule.setting):  # C++ reads it in the first, and Python in the second
        with pytest.raises(ValueError, match=f"FUSELAB_KERNELS must be auto, always or never, not '{value}'"):
            call()


def test_a_toolkit_that_is_newer_than_the_driver_is_named(monkeypatch):
    def launch(*_):
        raise RuntimeError("CUDA error in kernel 'tuned': CUDA driver version is insufficient for CUDA runtime version")

    monkeypatch.setattr(libraries, "operators", lambda *_: SimpleNamespace(linear=launch))
    with pytest.warns(match="driver version is insufficient.*Set CUDA_HOME to a toolkit no newer"):
        assert dispatch.library_for.__wrapped__(torch.device("cpu")) is None


TRAINS = """
import sys, warnings, torch, fuselab.nn
from fuselab.nn import dispatch
from profiled import assert_same, launches
warnings.simplefilter("always", UserWarning)
exec(sys.argv[2])
with torch.device(sys.argv[1]):
    layer, x = fuselab.nn.Linear(24, 16), torch.randn(20, 24, requires_grad=True)
    for _ in range(3):
        assert_same(layer(x), x @ layer.weight.T + layer.bias)
    assert_same(torch.autograd.grad(layer(x).sum(), layer.weight), x.sum(0).expand(16, 24))
    print(launches(lambda: layer(x).sum().backward()))
"""


def trains(device="cpu", first="", **changes):
    """In a new process: how many launches were ours, and the warnings of fuselab."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "FUSELAB_KERNELS": "always", **changes}
    done = subprocess.run(
        [sys.executable, "-c", TRAINS, device, first], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return int(done.stdout), [line for line in done.stderr.splitlines() if "UserWarning: fuselab" in line]


@pytest.mark.slow
def test_without_a_compiler_it_says_so_once_and_uses_pytorch(tmp_path):
    count, (warning,) = trains(CXX=str(tmp_path / "g++"), XDG_CACHE_HOME=str(tmp_path))
    assert count == 0 and "no C++ compiler was found. Install g++" in warning


@pytest.mark.slow
def test_never_builds_nothing_and_so_needs_no_compiler(tmp_path):
    assert trains(CXX=str(tmp_path / "g++"), XDG_CACHE_HOME=str(tmp_path), FUSELAB_KERNELS="never") == (0, [])
    assert not (tmp_path / "fuselab").exists()


@pytest.mark.slow
def test_a_model_that_is_too_small_for_our_kernels_builds_none_of_them(tmp_path):
    everything = """
layer, x = fuselab.nn.Linear(24, 16), torch.randn(20, 24)
fuselab.nn.explain(layer, x)
torch.compile(lambda x: torch.relu(layer(x)), backend="fuselab")(x)
"""
    assert trains(first=everything, XDG_CACHE_HOME=str(tmp_path), FUSELAB_KERNELS="auto") == (0, [])
    assert [file.name for file in (tmp_path / "fuselab").rglob("*.so")] == ["rule.so"]


def test_a_build_is_announced_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(libraries, "_build", lambda *_: None)
    for _ in range(2):
        libraries._built("its dispatcher", tmp_path, [])
    (line,) = caplog.messages
    assert line.startswith("fuselab is building its dispatcher.")


@pytest.mark.slow
def test_with_a_cache_that_cannot_be_made_it_says_so_once_and_uses_pytorch():
    count, (warning,) = trains(XDG_CACHE_HOME=os.devnull)
    assert count == 0 and "Set XDG_CACHE_HOME" in warning


@pytest.mark.slow
def test_a_filled_cache_loads_without_a_write():
    """An audit hook refuses them, since permissions do not bind root."""
    assert dispatch.load() and dispatch.library_for(torch.device("cpu"))
    read_only = f"""
def refuse(event, args):
    writes = event in ("os.mkdir", "os.remove", "os.utime") or (event == "open" and args[2] & 3)
    if writes and str(args[0]).startswith({str(cache_folder() / "fuselab_")!r}):
        raise PermissionError(30, "Read-only file system")
sys.addaudithook(refuse)
"""
    assert trains(first=read_only) == (3, [])


@pytest.mark.gpu
@pytest.mark.slow
def test_without_nvcc_a_data_centre_gpu_trains_on_triton():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    count, (warning,) = trains("cuda", "dispatch.libraries.nvcc_version = lambda: None")
    assert count == 3 and "slower Triton kernels" in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    "where", ["cpu", *(pytest.param(one, marks=pytest.mark.gpu) for one in ("cuda", "cuda triton"))]
)
def test_a_product_whose_workspace_does_not_fit_runs_on_pytorch(where, our_kernels):
    program, environment = Path(__file__).with_name("short_of_memory.py"), {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, program, *where.split()], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    names = ("Linear", "LinearSigmoidResidual", "LinearScaleBatchNorm", "back end", "backward")
    assert done.stdout.splitlines() == [f"{name} False True" for name in names]


def test_the_quick_bound_on_size_is_the_heuristics_own_and_yields_to_the_setting(monkeypatch):
    bounds = re.findall(r"kLeastFlopsOn\w+ = ([\de.]+)", (KERNELS / "nn/rule.h").read_text())
    assert min(map(float, bounds)) == rule.LEAST_FLOPS
    x = torch.empty(100, 100)
    assert rule.is_too_small(x, 199) and not rule.is_too_small(x, 200)
    monkeypatch.setenv("FUSELAB_KERNELS", "always")
    assert not rule.is_too_small(x, 1)
