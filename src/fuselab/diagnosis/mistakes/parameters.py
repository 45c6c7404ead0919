"""Parameters that are ignored, read in another layout, or taken for one another."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from fuselab.diagnosis import Hypothesis, Kind
from fuselab.diagnosis.mistakes.changes import Rewrite, read_channels_last, strided
from fuselab.pytorch.state import state_of

NEARBY = 4  # later tensors of one shape, any of which a tensor may be swapped with


def _rewritten(rewrites: Mapping[str, Rewrite], model: nn.Module) -> None:
    for name, rewrite in rewrites.items():
        tensor = model.get_parameter(name)
        tensor.copy_(rewrite(tensor.clone()))


def _read_transposed(tensor: Tensor) -> Tensor:
    """What a kernel sees that takes a matrix's two, or a filter's first two, dimensions to be the other way round."""
    return tensor.reshape(tensor.shape[1], tensor.shape[0], *tensor.shape[2:]).transpose(0, 1)


def _square_rows(tensor: Tensor) -> Tensor:
    return strided(tensor.shape, [len(tensor) * tensor.stride(1), *tensor.stride()[1:]], tensor)


def _of_a_tensor(name: str, tensor: Tensor) -> Iterator[tuple[Kind, str, Rewrite]]:
    if sum(size > 1 for size in tensor.shape) <= 1 or "norm" in name or "bias" in name:
        yield "omission", "{} is ignored, as if it were all 0", torch.zeros_like
        yield "omission", "{} is ignored, as if it were all 1", torch.ones_like
        yield "operation", "the sign of {} is lost", torch.abs
        yield "indexing", "only the first element of {} is read", lambda w: w.flatten()[0]
    if "bias" in name:
        yield "operation", "{} is added twice", lambda w: 2 * w
    if tensor.dim() >= 2 and min(tensor.shape[:2]) > 1:
        which = "first two" if tensor.dim() > 2 else "two"
        yield "layout", f"{{}} is read transposed, with its {which} indices swapped", _read_transposed
        if tensor.shape[0] != tensor.shape[1]:
            text = "{} is transposed in memory, and then read as if it were not"
            yield "layout", text, lambda w: w.transpose(0, 1).reshape(w.shape)
            text = f"{{}} is read as if each of its rows had {len(tensor):,} entries, and not {tensor.shape[1]:,}"
            yield "layout", text, _square_rows
        yield "indexing", "{} has no offset for its second index, so the first serves all", lambda w: w[:, :1]
    if tensor.dim() >= 2 and len(tensor) > 1:
        yield "indexing", "{} has no offset for its first index, so the first serves all", lambda w: w[:1]
    if tensor.dim() > 2 and min(tensor.shape[1], tensor.shape[2:].numel()) > 1:
        text = "the filter {} is read as channels-last"
        yield "layout", text, read_channels_last
    if tensor.dim() > 2 and tensor.shape[2:].numel() > 1:
        yield "layout", "the filter {} is mirrored", lambda w: w.flip(*range(2, w.dim()))
    if tensor.dim() > 3 and tensor.shape[2:].numel() > 1:
        text = "the filter {} is read with its height and width swapped"
        yield "layout", text, lambda w: w.reshape(*w.shape[:-2], w.shape[-1], w.shape[-2]).mT


def _by_group(size: int, values: Tensor) -> Tensor:
    return values[torch.arange(len(values), device=values.device) // size]


def _of_a_norm(layer: nn.Module) -> Iterator[tuple[Kind, str, Rewrite, Rewrite]]:
    yield "omission", "the affine step, {}, is left out", torch.ones_like, torch.zeros_like
    if isinstance(layer, nn.GroupNorm):
        by_group = partial(_by_group, layer.num_channels // layer.num_groups)
        yield "indexing", "the affine step, {}, is indexed by group, and not by channel", by_group, by_group


def _set(name: str, settings: Mapping[str, object], model: nn.Module) -> None:
    vars(model.get_submodule(name)).update(settings)


def _of_settings(layer: nn.Module) -> Iterator[tuple[Kind, str, dict[str, object]]]:
    if isinstance(layer, nn.MultiheadAttention):
        yield "indexing", "{} has one head of the whole width", {"num_heads": 1}
        yield (
            "layout",
            "{} attends across the batch, and not along the sequence",
            {"batch_first": not layer.batch_first},
        )
    if isinstance(layer, nn.TransformerEncoderLayer):
        text = f"{{}} normalises {'after' if layer.norm_first else 'before'} each block"
        yield "order", text, {"norm_first": not layer.norm_first}
    if isinstance(layer, nn.GroupNorm):
        for groups in {layer.num_channels // layer.num_groups} - {layer.num_groups}:
            yield "indexing", f"{{}} has {groups} groups, and not {layer.num_groups}", {"num_groups": groups}


def of_each(model: nn.Module) -> Iterator[tuple[Hypothesis, str, tuple[str, ...]]]:
    """Each mistake, with the name of its tensor and that of the same tensor in every layer of the kind."""
    for prefix, layer in model.named_modules():
        own, kind_of_layer = dict(layer.named_parameters(prefix, recurse=False)), type(layer).__name__
        for kind, text, settings in _of_settings(layer):
            mistake = Hypothesis(kind, text, before=partial(_set, prefix, settings), alters=(prefix,))
            yield mistake, prefix, (kind_of_layer,)
        for name, tensor in own.items():
            for kind, text, rewrite in _of_a_tensor(name, tensor):
                square = rewrite is _read_transposed and tensor.shape[0] == tensor.shape[1]
                before = partial(_rewritten, {name: rewrite})
                mistake = Hypothesis(kind, text, before=before, alters=(name,), confusable=(name,) if square else ())
                role = re.sub(r"_l\d+(_reverse)?$", "", name.rpartition(".")[2])  # in all of a recurrent stack
                yield mistake, name, (f"{kind_of_layer}'s {role}",)
        if "Norm" in kind_of_layer and [name.rpartition(".")[2] for name in own] == ["weight", "bias"]:
            for kind, text, *rewrites in _of_a_norm(layer):
                before = partial(_rewritten, dict(zip(own, rewrites, strict=True)))
                mistake = Hypothesis(kind, text, before=before, alters=tuple(own))
                yield mistake, " and ".join(own), (f"{kind_of_layer}'s weight and bias",)


def _exchanged(one: str, other: str, model: nn.Module) -> None:
    a, b = (state_of(model)[name] for name in (one, other))
    first = a.clone()
    a.copy_(b.reshape(a.shape))
    b.copy_(first.reshape(b.shape))


def _copied(source: str, target: str, model: nn.Module) -> None:
    state = state_of(model)
    state[target].copy_(state[source].reshape(state[target].shape))


def _layer_copied(source: str, target: str, model: nn.Module) -> None:
    for name, _ in model.get_submodule(target).named_parameters():
        _copied(f"{source}.{name}", f"{target}.{name}", model)


def _layers_reused(model: nn.Module) -> Iterator[Hypothesis]:
    last: dict[tuple[object, ...], str] = {}
    for name, layer in model.named_modules():
        shapes = tuple((key, tensor.shape) for key, tensor in layer.named_parameters())
        if len(shapes) > 1 and shapes in last:
            text = f"{name} uses the parameters of {last[shapes]}"
            yield Hypothesis("indexing", text, before=partial(_layer_copied, last[shapes], name), alters=(name,))
        last[shapes] = name


def swaps(model: nn.Module) -> Iterator[Hypothesis]:
    by_shape: dict[torch.Size, list[str]] = {}
    for name, tensor in state_of(model).items():
        if tensor.is_floating_point():
            by_shape.setdefault(tensor.squeeze().shape, []).append(name)
    for names in by_shape.values():
        for place, one in enumerate(names):
            for other in names[place + 1 : place + 1 + NEARBY]:
                text, both = f"{one} and {other} are swapped", (one, other)
                yield Hypothesis("indexing", text, before=partial(_exchanged, *both), alters=both, confusable=both)
                for source, target in ((one, other), (other, one)):
                    text = f"{source} is read in place of {target}"
                    yield Hypothesis("indexing", text, before=partial(_copied, source, target), alters=(target,))
    yield from _layers_reused(model)
