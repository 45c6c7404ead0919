"""Each private name of torch's still does what fuselab expects, and only `private.py` spells one."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fuselab.pytorch import private

aten = torch.ops.aten
ROOT = Path(__file__).parents[2]
PRIVATE = ROOT / "src/fuselab/pytorch/private.py"
# Attributes with an underscore that are Python's own: of a named tuple, of ctypes, of `os` and of `sys`.
PYTHONS_OWN = {"_asdict", "_fields", "_fields_", "_make", "_replace", "_exit", "_current_frames"}
OF_A_LAYER = {name for name in dir(nn.Module()) if name.startswith("_")}
# These look for torch's modules by name, and import or call nothing.
NAMED_IN_TEXT = {
    "src/fuselab/pytorch/flags.py": ["torch._dynamo"],
    "src/fuselab/formats/kernelbench/own_kernel.py": ["torch/_ops.py"],
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_in(text):
    """Yields what may be a private name of torch's. Any other object's underscore attribute counts as one."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if path.startswith("torch.") and any(map(is_private, path.split("."))):
                    yield path
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in PYTHONS_OWN:
            is_of_its_own_class = ast.unparse(node.value) in ("self", "cls", "super()") and node.attr not in OF_A_LAYER
            if not is_of_its_own_class:
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and re.match(r"torch[\w./]*[./]_[a-zA-Z]", str(node.value)):
            yield node.value


@pytest.mark.parametrize(
    "text",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch._guards import tracing",
        "torch.cuda._sleep(1)",
        "x._version",
        "self._parameters",
        "import_module('torch._inductor')",
    ],
)
def test_the_search_finds_each_way_to_spell_a_private_name(text):
    assert list(private_names_in(text))


def test_no_other_source_file_spells_a_private_name():
    files = [file for folder in ("src", "pipelines", "kernels", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    assert PRIVATE in files
    found = {str(file.relative_to(ROOT)): list(private_names_in(file.read_text())) for file in files if file != PRIVATE}
    assert {path: names for path, names in found.items() if names and names != NAMED_IN_TEXT.get(path)} == {}


def test_every_name_is_exercised_here():
    names = set()
    for node in ast.parse(PRIVATE.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names.add(node.targets[0].id)
        elif isinstance(node, ast.ImportFrom):
            names.update(alias.name for alias in node.names if alias.asname == alias.name)
    assert names - set(re.findall(r"private\.(\w+)", Path(__file__).read_text())) == {"F"}


def test_importing_it_or_the_layers_loads_neither_dynamo_nor_inductor():
    code = "import sys, fuselab.pytorch.private, fuselab.nn; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch._dynamo", "torch._inductor"} & set(loaded)


def test_the_classes_and_tables_of_layers():
    assert issubclass(nn.InstanceNorm1d, private.NormBase) and not issubclass(nn.InstanceNorm1d, private.BatchNormBase)
    assert issubclass(nn.BatchNorm2d, private.BatchNormBase) and issubclass(nn.Dropout2d, private.DropoutBase)
    assert private.original_linear is nn.functional.linear
    norm = nn.BatchNorm1d(3)
    assert private.parameter_table(norm)["weight"] is norm.weight
    assert private.buffer_table(norm)["running_mean"] is norm.running_mean
    assert private.child_table(nn.Sequential(norm)) == {"0": norm}


def test_every_kind_of_forward_hook_is_seen():
    layer = nn.ReLU()
    for register in (
        layer.register_forward_hook,
        layer.register_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
    ):
        with register(lambda *_: None):
            assert private.has_forward_hooks(layer)
        assert not private.has_forward_hooks(layer)


def test_backward_hooks():
    layer = nn.Linear(2, 2)
    for register in (
        layer.register_full_backward_hook,
        layer.register_full_backward_pre_hook,
        nn.modules.module.register_module_full_backward_pre_hook,
    ):
        with register(lambda *_: None):
            assert private.has_backward_hooks(layer)
        assert not private.has_backward_hooks(layer)


def test_modes():
    seen = []

    class Recording(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with torch.device("cpu"), Recording() as mode:
        x.sin()
        with private.without_dispatch_modes():
            x.cos()
        assert [type(one) for one in private.function_modes()] == [private.DeviceContext]
        assert private.active_modes() == [*private.function_modes(), mode]
    assert seen == [aten.sin.default] and isinstance(mode, private.TorchDispatchMode)


def test_autocast_and_autograd():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), private.without_autocast():
        assert (x @ x).dtype == torch.float32
    with private.below_autograd():
        assert not x.sin().requires_grad
    assert private.any_requires_grad(None, 2.0, x) and not private.any_requires_grad(x.detach())

    assert not private.is_transforming()
    with forward_ad.dual_level():
        assert private.is_transforming()
    assert torch.func.vmap(lambda row: row * private.is_transforming())(x).all()


def test_the_profiler_sees_a_named_block():
    with torch.autograd.profiler.profile(use_kineto=True) as profiler, private.profiled_as_operator("test::block"):
        assert private.is_profiling()
    assert not private.is_profiling()
    assert "test::block" in [event.name for event in profiler.function_events]


@pytest.mark.gpu
def test_a_gpu_is_kept_busy():
    private.spin_gpu(10**9)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_trees():
    exported = torch.export.export(nn.Identity(), ({"x": torch.ones(1)},), strict=False)
    structure = exported.call_spec.out_spec
    assert isinstance(structure, private.TreeSpec) and private.tree_unflatten([7], structure) == {"x": 7}
    assert private.tree_flatten({"x": 7}) == ([7], structure)
    assert private.tree_leaves(private.tree_map_only(int, str, [1, {"a": 2.0}])) == ["1", 2.0]


def test_operators():
    add, x = aten.add.Tensor, torch.randn(2, 3)
    assert isinstance(add, private.OpOverload)
    assert (private.operator_name(add), private.overload_name(add)) == ("add", "Tensor")
    assert len(private.schema_of(add).returns) == 1
    assert private.arguments_by_name(add, (1, 2), {"alpha": 3}) == {"self": 1, "other": 2, "alpha": 3}
    assert private.is_composite(aten.linear.default) and not private.is_composite(add)
    assert private.promoted_type(x.bool(), 2.0) == torch.float32 and private.promoted_type(x.half(), 2) == torch.half
    torch.testing.assert_close(private.decomposition_table[private.aten_softmax](x, 1, False), x.softmax(1))
    with pytest.raises(RuntimeError, match="dtype"):
        private.aten_assert_metadata(x, dtype=torch.int32)


def test_fake_tensors_and_graphs():
    with private.FakeTensorMode() as mode:
        fake = torch.ones(2)
        with private.unset_fake_temporarily():
            assert type(torch.ones(2)) is torch.Tensor
    assert type(fake) is private.FakeTensor and private.detect_fake_mode([fake]) is mode
    with private.tracing(private.TracingContext(mode)):
        assert private.TracingContext.try_get().fake_mode is mode

    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    assert not private.is_erased(node)
    graph.erase_node(node)
    assert private.is_erased(node)


@pytest.mark.slow
def test_dynamo_takes_a_constant_and_compiles_again_when_its_guard_fails(tmp_path, monkeypatch):
    @private.runs_while_tracing
    def depth():
        private.guard_on_result_of("os.getcwd")
        return len(os.getcwd().split("/"))  # noqa: PTH109

    compiled = torch.compile(lambda x: x * depth(), backend="eager", fullgraph=True)
    for folder in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(folder)
        assert compiled(torch.ones(())) == len(folder.parts)


@pytest.mark.slow
def test_the_compilers_options_and_tables():
    assert private.inductor_options_for("reduce-overhead", None) == {"triton.cudagraphs": True}
    with pytest.raises(RuntimeError, match="no_such_option"):
        private.inductor_options_for(None, {"no_such_option": 1})
    with private.inductor_config().patch(emulate_precision_casts=True):
        assert private.inductor_config().emulate_precision_casts
    assert aten.gelu.default in private.inductor_decompositions()
    plain, inference_aware = private.graph_pass_classes()
    assert hasattr(plain, "uuid") and issubclass(inference_aware or plain, plain)
    assert not private.has_activation_budget()
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert private.has_activation_budget()
    private.reset_cuda_graphs()


@pytest.mark.slow
def test_inductor_compiles_both_kinds_of_graph_with_an_operator_of_ours():
    @torch.library.custom_op("fuselab_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    operator, x = torch.ops.fuselab_test.twice.default, torch.ones(3)
    private.register_with_inductor(operator)
    options = {"implicit_fallbacks": False, "force_disable_caches": True}
    compiled = private.compile_aten_graph(make_fx(lambda x: (operator(x),))(x), [x], options)
    assert compiled(x)[0].tolist() == [2, 2, 2]

    def backend(graph, inputs):
        return private.compile_dynamo_graph(graph, inputs, options, inner=private.compile_one_pass)

    assert torch.compile(lambda x: operator(x), backend=backend, fullgraph=True)(x).tolist() == [2, 2, 2]


@pytest.mark.gpu
def test_an_elementwise_kernel_is_made_from_its_source():
    twice = private.elementwise_kernel("template <typename T> T twice(T x) { return 2 * x; }")
    assert twice(torch.ones(3, device="cuda:0")).tolist() == [2, 2, 2]


def test_fma_contraction_is_off_only_within_the_block():
    from torch._inductor.codegen.triton import TritonKernel

    usual = TritonKernel.triton_meta_common()
    with private.without_fma_contraction():
        assert TritonKernel.triton_meta_common() == usual | {"enable_fp_fusion": False} != usual
    assert TritonKernel.triton_meta_common() == usual


def test_a_ninja_file_has_torchs_flags_and_the_given_ones(tmp_path):
    private.write_ninja_file(tmp_path / "build.ninja", tmp_path / "one.cpp", ["-DMINE"])
    text = (tmp_path / "build.ninja").read_text()
    assert "build one.o: compile" in text and "-DMINE" in text and "-DTORCH_API_INCLUDE_EXTENSION_H" in text
    assert "TORCH_EXTENSION_NAME" not in text


def test_attentions_operators_are_those_behind_the_public_function():
    query = torch.randn(1, 2, 5, 8)
    expected = nn.functional.scaled_dot_product_attention(query, query, query)
    torch.testing.assert_close(private.unfused_attention(query, query, query)[0], expected)
    # The back end passes these to the dispatcher by their places.
    names = [
        " ".join(argument.name for argument in private.schema_of(operator).arguments)
        for operator in (private.aten_efficient_attention, private.aten_efficient_attention_backward)
    ]
    assert names == [
        "query key value attn_bias compute_log_sumexp dropout_p is_causal scale",
        "grad_out_ query key value attn_bias out logsumexp philox_seed philox_offset dropout_p grad_input_mask "
        "is_causal scale",
    ]


def test_a_profile_gives_each_operators_tensors():
    x = torch.ones(3, 5).T
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profiler:
        x.neg()
    (event,) = (event for event in profiler.function_events if event.name == "aten::neg")
    (given,) = private.profiled_arguments(profiler)[event.id]
    assert isinstance(given, private.ProfiledTensor)
    assert (given.sizes, given.strides, given.dtype, given.device) == ([5, 3], [1, 5], x.dtype, x.device)


def test_a_functions_two_graphs_are_compiled_as_they_are_needed():
    graphs = []
    function = private.with_compiled_derivative(
        lambda given: given["x"].sin(),
        lambda module, _: graphs.append(module) or module.forward,
        private.partition_as_inductor_does,
        {},
    )
    x = torch.randn(3, requires_grad=True)
    y = function({"x": x})
    assert len(graphs) == 1
    y.sum().backward()
    assert len(graphs) == 2 and torch.equal(x.grad, x.cos())
