"""Parameters that are ignored, read in another layout, or taken for one another."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from fuselab.diagnosis import Hypothesis, Kind
from fuselab.diagnosis.mistakes.changes import Rewrite, read_channels_last, strided
from fuselab.pytorch.state import state_of

Rewrites = Iterator[tuple[Kind, str, Rewrite]]
NEARBY = 4  # later tensors of one shape, any of which a tensor may be swapped with


def _rewritten(rewrites: Mapping[str, Rewrite], model: nn.Module) -> None:
    """Rewrites the parameters of those names, in place."""
    for name, rewrite in rewrites.items():
        tensor = model.get_parameter(name)
        tensor.copy_(rewrite(tensor.clone()))


def _read_transposed(tensor: Tensor) -> Tensor:
    """Reads a matrix, or a filter, as if its first two dimensions were the other way round in memory."""
    return tensor.reshape(tensor.shape[1], tensor.shape[0], *tensor.shape[2:]).transpose(0, 1)


def _mirrored(weight: Tensor) -> Tensor:
    return weight.flip(*range(2, weight.dim()))


def _square_rows(tensor: Tensor) -> Tensor:
    """Reads a weight as if its second dimension were as long as its first."""
    return strided(tensor.shape, [len(tensor) * tensor.stride(1), *tensor.stride()[1:]], tensor)


def _of_a_matrix(rows: int, columns: int, rank: int) -> Rewrites:
    """Yields the ways to confuse the first two dimensions of a weight."""
    which = "first two" if rank > 2 else "two"
    yield "layout", f"{{}} is read transposed, with its {which} indices swapped", _read_transposed
    if rows != columns:
        text = "{} is transposed in memory, and then read as if it were not"
        yield "layout", text, lambda w: w.transpose(0, 1).reshape(w.shape)
        text = f"{{}} is read as if each of its rows had {rows:,} entries, and not {columns:,}"
        yield "layout", text, _square_rows
    yield "indexing", "{} has no offset for its second index, so the first serves all", lambda w: w[:, :1]


def _of_a_filter(shape: torch.Size) -> Rewrites:
    """Yields the ways to misread a convolution's weight that has several taps."""
    if shape[1] > 1:
        yield "layout", "the filter {} is read as channels-last", read_channels_last
    yield "layout", "the filter {} is mirrored", _mirrored
    if len(shape) > 3:
        text = "the filter {} is read with its height and width swapped"
        yield "layout", text, lambda w: w.reshape(*w.shape[:-2], w.shape[-1], w.shape[-2]).mT


def _of_a_tensor(name: str, shape: torch.Size) -> Rewrites:
    """Yields the ways to ignore or misread the parameter of that name."""
    is_vector = sum(size > 1 for size in shape) <= 1
    if is_vector or "norm" in name or "bias" in name:
        yield "omission", "{} is ignored, as if it were all 0", torch.zeros_like
        yield "omission", "{} is ignored, as if it were all 1", torch.ones_like
        yield "operation", "the sign of {} is lost", torch.abs
        yield "indexing", "only the first element of {} is read", lambda w: w.flatten()[0]
    if "bias" in name:
        yield "operation", "{} is added twice", lambda w: 2 * w
    if len(shape) < 2:
        return
    if min(shape[:2]) > 1:
        yield from _of_a_matrix(shape[0], shape[1], rank=len(shape))
    if shape[0] > 1:
        yield "indexing", "{} has no offset for its first index, so the first serves all", lambda w: w[:1]
    if shape[2:].numel() > 1:
        yield from _of_a_filter(shape)


def _by_group(size: int, values: Tensor) -> Tensor:
    return values[torch.arange(len(values), device=values.device) // size]


def _of_a_norm(layer: nn.Module) -> Iterator[tuple[Kind, str, Rewrite, Rewrite]]:
    """Yields the mistakes in a norm's affine step, each with a rewrite of the weight and one of the bias."""
    yield "omission", "the affine step, {}, is left out", torch.ones_like, torch.zeros_like
    if isinstance(layer, nn.GroupNorm):
        by_group = partial(_by_group, layer.num_channels // layer.num_groups)
        yield "indexing", "the affine step, {}, is indexed by group, and not by channel", by_group, by_group


def _set(name: str, settings: Mapping[str, object], model: nn.Module) -> None:
    vars(model.get_submodule(name)).update(settings)


def _of_settings(layer: nn.Module) -> Iterator[tuple[Kind, str, dict[str, object]]]:
    """Yields the mistakes that other values of a layer's attributes would make."""
    if isinstance(layer, nn.MultiheadAttention):
        yield "indexing", "{} has one head of the whole width", {"num_heads": 1}
        text = "{} attends across the batch, and not along the sequence"
        yield "layout", text, {"batch_first": not layer.batch_first}
    if isinstance(layer, nn.TransformerEncoderLayer):
        text = f"{{}} normalises {'after' if layer.norm_first else 'before'} each block"
        yield "order", text, {"norm_first": not layer.norm_first}
    if isinstance(layer, nn.GroupNorm):
        groups = layer.num_channels // layer.num_groups  # the size of a group, taken for their number
        if groups != layer.num_groups:
            yield "indexing", f"{{}} has {groups} groups, and not {layer.num_groups}", {"num_groups": groups}


def of_each(model: nn.Module) -> Iterator[tuple[Hypothesis, str, tuple[str, ...]]]:
    """Yields each mistake in one layer, with a title for its place and one for that place in all layers of the kind."""
    for prefix, layer in model.named_modules():
        own = dict(layer.named_parameters(prefix, recurse=False))
        kind_of_layer = type(layer).__name__
        for kind, text, settings in _of_settings(layer):
            mistake = Hypothesis(kind, text, before=partial(_set, prefix, settings), alters=(prefix,))
            yield mistake, prefix, (kind_of_layer,)
        for name, tensor in own.items():
            for kind, text, rewrite in _of_a_tensor(name, tensor.shape):
                square = rewrite is _read_transposed and tensor.shape[0] == tensor.shape[1]
                before = partial(_rewritten, {name: rewrite})
                mistake = Hypothesis(
                    kind,
                    text,
                    before=before,
                    alters=(name,),
                    confusable=(name,) if square else (),
                    scrambles=rewrite in (_read_transposed, _mirrored),
                )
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
    """Yields each layer with the parameters of the last one before it that has the same shapes."""
    last: dict[tuple[object, ...], str] = {}
    for name, layer in model.named_modules():
        shapes = tuple((key, tensor.shape) for key, tensor in layer.named_parameters())
        if len(shapes) > 1 and shapes in last:
            text = f"{name} uses the parameters of {last[shapes]}"
            yield Hypothesis("indexing", text, before=partial(_layer_copied, last[shapes], name), alters=(name,))
        last[shapes] = name


def _read_in_place_of(source: str, target: str) -> Hypothesis:
    text = f"{source} is read in place of {target}"
    return Hypothesis("indexing", text, before=partial(_copied, source, target), alters=(target,))


def _confused(one: str, other: str) -> Iterator[Hypothesis]:
    """Yields two tensors that are swapped, and each half of that mistake."""
    both = one, other
    halves = _read_in_place_of(one, other), _read_in_place_of(other, one)
    text = f"{one} and {other} are swapped"
    yield Hypothesis("indexing", text, before=partial(_exchanged, *both), alters=both, confusable=both, milder=halves)
    yield from halves


def swaps(model: nn.Module) -> Iterator[Hypothesis]:
    """Yields tensors of one shape that are swapped, or read in one another's place."""
    by_shape: dict[torch.Size, list[str]] = {}
    for name, tensor in state_of(model).items():
        if tensor.is_floating_point():
            by_shape.setdefault(tensor.squeeze().shape, []).append(name)
    for names in by_shape.values():
        for place, one in enumerate(names):
            for other in names[place + 1 : place + 1 + NEARBY]:
                yield from _confused(one, other)
    yield from _layers_reused(model)
