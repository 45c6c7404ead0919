"""A rewritten graph keeps each step on its stream, and on its side of every effect."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fuselab.compiler import nodes
from fuselab.compiler.rewrite import rewrite


def layer(x, weight, addend, matrix):
    z = torch.addmm(addend, x, weight, alpha=2)
    return (z.tanh() * matrix.exp()).view(6, 3, 4).sum(2)


def graph_of(function, annotate=lambda operator: {}):
    """Returns its ATen graph. `annotate` gives further meta for a node, by the name of its operator."""
    inputs = [torch.randn(shape) for shape in ((6, 5), (5, 12), (6, 12), (6, 12))]
    graph = make_fx(function, tracing_mode="fake")(*inputs).graph
    for node in calls_in(graph):
        node.meta |= annotate(nodes.operator_of(node))
    return graph


def calls_in(graph):
    return [node for node in graph.nodes if node.op == "call_function"]


def steps_in(fusions):
    return {name for fusion in fusions for name in nodes.step_names(fusion.inside + fusion.gathered)}


def test_every_new_node_has_the_meta_of_what_it_replaces():
    meta = {"custom": {"stream": 1}, "stack_trace": "model.py:7", "nn_module_stack": {"head": ("head", "Linear")}}
    graph = graph_of(layer, lambda operator: meta)
    assert {"tanh", "exp", "sum"} <= steps_in(rewrite(graph, lambda _: True))
    assert all(meta.items() <= node.meta.items() for node in calls_in(graph))


@pytest.mark.parametrize("meta", [{"custom": {"stream": 1}}, {"should_fallback": True}], ids=str)
@pytest.mark.parametrize("step", ["tanh", "exp", "sum"])
def test_a_step_that_is_to_run_elsewhere_stays_out(step, meta):
    graph = graph_of(layer, lambda operator: meta if operator == step else {})
    (fusion,) = rewrite(graph, lambda _: True)
    assert step not in steps_in([fusion]) and step in map(nodes.operator_of, calls_in(graph))


def test_a_product_that_is_marked_for_pytorch_stays_pytorchs():
    graph = graph_of(layer, lambda operator: {"custom": {"fallback_to_eager": True}})
    assert rewrite(graph, lambda _: True) == []


def test_nothing_is_read_after_a_write_that_it_came_before():
    def overwrites(x, weight, addend, matrix):
        gate = matrix.exp()
        matrix.zero_()
        y = (x @ weight).tanh() * gate
        x.zero_()
        return y.sin()

    assert steps_in(rewrite(graph_of(overwrites), lambda _: True)) == {"tanh", "mul"}
