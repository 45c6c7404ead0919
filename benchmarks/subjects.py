"""Makes what the drop-in benchmark runs: single layers, awkward data, whole models and random shapes."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuselab.models import SigmoidResidual


class Subject(NamedTuple):
    """A model with its input, and the name of its row."""

    name: str
    model: nn.Module
    x: Tensor


WITH_ITS_HEAD = "AutoModelForCausalLM"
SHAPES = [
    (1, 768, 768), (8, 4096, 4096), (256, 512, 512), (512, 768, 768), (65536, 64, 64), (1048576, 16, 16),
    (100000, 256, 1), (100000, 3, 256), (2048, 1024, 1024),
]  # fmt: skip


def _layer(batch: int, in_features: int, out_features: int) -> Subject:
    x = torch.randn(batch, in_features, requires_grad=True)
    return Subject(f"{batch} x {in_features} x {out_features}", nn.Linear(in_features, out_features), x)


def layers(*, gpu: bool) -> Iterator[Subject]:
    """Yields a Linear layer at each of the fixed shapes."""
    for shape in SHAPES:
        yield _layer(*shape)
    if gpu:
        yield _layer(4096, 4096, 4096)


def fused_layers() -> Iterator[Subject]:
    """Yields the plain form of a layer that we fuse, at a deep, a shallow and a small shape."""
    for batch, in_features, out_features in ((512, 1024, 1024), (4096, 64, 2048), (128, 256, 256), (4, 16, 16)):
        layer = SigmoidResidual(in_features, out_features, 2.0)
        yield Subject(f"{batch} x {in_features} x {out_features}", layer, torch.randn(batch, in_features))


def random_layers(count: int, seed: int, *, gpu: bool) -> Iterator[Subject]:
    """Yields Linear layers of random shapes.

    Sizes are log-uniform, with a batch up to 2^20 and features up to 2^14. Half the shapes are multiples of 64.
    """
    draw = random.Random(seed)
    most_flops = 3e11 if gpu else 2e9
    most_elements = 2**28 if gpu else 2**24
    while count:
        step = draw.choice([1, 64])
        batch, depth, out = (round(2 ** draw.uniform(0, bits)) for bits in (20, 14, 14))
        depth, out = (step * math.ceil(size / step) for size in (depth, out))
        if 2 * batch * depth * out <= most_flops and (batch + out) * depth + batch * out <= most_elements:
            count -= 1
            yield _layer(batch, depth, out)


def _sparse(matrix: Tensor, density: float) -> Tensor:
    return matrix * (torch.rand_like(matrix) < density)


def _with(matrix: Tensor, value: float) -> Tensor:
    matrix[7, 7] = value
    return matrix


def _one_hot(x: Tensor) -> Tensor:
    return nn.functional.one_hot(x.argmax(1), x.shape[1]).float()


def _spread(x: Tensor) -> Tensor:
    return torch.logspace(-6, 6, x.shape[1])


DATA: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "randn": lambda x, w: (x, w),
    "x 1% dense, weight 5% dense": lambda x, w: (_sparse(x, 0.01), _sparse(w, 0.05)),
    "one-hot x, half the weight pruned": lambda x, w: (_one_hot(x), _sparse(w, 0.5)),
    "ReLU of x, identity weight": lambda x, w: (x.relu(), torch.eye(*w.shape)),
    "zeros and ones, 1% dense": lambda x, w: (_sparse(torch.ones_like(x), 0.01), _sparse(torch.ones_like(w), 0.01)),
    "signs, whose sums often cancel": lambda x, w: (x.sign(), w.sign()),
    "one NaN in the weight": lambda x, w: (x, _with(w, math.nan)),
    "x all NaN": lambda x, w: (x * math.nan, w),
    "weight all NaN": lambda x, w: (x, w * math.nan),
    "one Inf in the weight": lambda x, w: (x, _with(w, math.inf)),
    "x all Inf": lambda x, w: (x * math.inf, w),
    "peaked softmax as x, weight 1% dense": lambda x, w: ((8 * x).softmax(1), _sparse(w, 0.01)),
    "features from 1e-6 to 1e6 that the weight undoes": lambda x, w: (x * _spread(x), w / _spread(x)),
}


def data(batch: int, in_features: int, out_features: int) -> Iterator[Subject]:
    """Yields a Linear layer of that shape for each kind of data in `DATA`."""
    for name, change in DATA.items():
        layer = nn.Linear(in_features, out_features, bias=False)
        x, layer.weight.data = change(torch.randn(batch, in_features), torch.randn(out_features, in_features))
        yield Subject(name, layer, x.requires_grad_())


class _OfTransformers(nn.Module):
    """One of transformers' models with random weights, as a function from a tensor to its first output."""

    def __init__(self, kind: str, auto_class: str = "AutoModel", **config: Any) -> None:
        import transformers

        super().__init__()
        settings = transformers.AutoConfig.for_model(kind, use_cache=False, **config)
        self.model = getattr(transformers, auto_class).from_config(settings)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def models(*, gpu: bool) -> Iterator[Subject]:
    """Yields whole models with random weights. A CPU gets smaller batches and fewer layers."""
    batch, length, depth = (16, 512, 12) if gpu else (1, 128, 2)
    tokens = torch.randint(1000, (batch, length))
    mlp = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    yield Subject("MLP 784-512-512-10, batch 256", mlp, torch.randn(256, 784))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), depth // 2)
    size = f"{batch} x {length} tokens"
    yield Subject(f"nn.TransformerEncoder, {depth // 2} x 1024, {size}", encoder, torch.randn(batch, length, 1024))
    yield Subject(f"BERT, {depth} x 768, {size}", _OfTransformers("bert", num_hidden_layers=depth), tokens)
    yield Subject(f"GPT-2, {depth} x 768, {size}", _OfTransformers("gpt2", n_layer=depth), tokens)
    images = torch.randn(4 * batch, 3, 224, 224)
    yield Subject(f"ViT, {depth} x 768, batch {len(images)}", _OfTransformers("vit", num_hidden_layers=depth), images)
    count = 4 if gpu else 1
    llama = _OfTransformers("llama", hidden_size=2048, intermediate_size=5632, num_hidden_layers=count)
    yield Subject(f"Llama, {count} x 2048, {size}", llama, tokens)
    yield Subject(f"Llama, {count} x 2048, two tokens", llama, tokens[:1, :2])


class _TriangleUpdate(nn.Module):
    """The update of each pair by its outgoing edges, as in protein structure models."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width)
        self.left, self.left_gate, self.right, self.right_gate, self.out, self.out_gate = (
            nn.Linear(width, width) for _ in range(6)
        )

    def forward(self, pairs: Tensor) -> Tensor:
        z = self.norm_in(pairs)
        left = self.left(z) * self.left_gate(z).sigmoid()
        right = self.right(z) * self.right_gate(z).sigmoid()
        update = torch.einsum("bikc,bjkc->bijc", left, right)
        return self.out(self.norm_out(update)) * self.out_gate(z).sigmoid()


def models_to_compile(*, gpu: bool) -> Iterator[Subject]:
    """Yields models of a few layers each, since compiling takes longer with every layer. None has dropout."""
    shorter = 1 if gpu else 32
    tokens = torch.randint(1000, (8, 1024 // shorter))
    gpt2 = _OfTransformers("gpt2", WITH_ITS_HEAD, n_layer=4, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    yield Subject("GPT-2, 4 x 768, {} x {} tokens".format(*tokens.shape), gpt2, tokens)
    tokens = torch.randint(1000, (2, 4096 // shorter))
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    llama = _OfTransformers("llama", WITH_ITS_HEAD, num_hidden_layers=2, **sizes)
    yield Subject("Llama, 2 x 2048, {} x {} tokens".format(*tokens.shape), llama, tokens)
    x = torch.randn(8, 2048 // shorter, 512)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048, dropout=0.0, batch_first=True), 2)
    yield Subject("nn.TransformerEncoder, 2 x 512, {} x {} tokens".format(*x.shape), encoder, x)
    x = torch.randn(1, 768 // shorter, 768 // shorter, 128, requires_grad=True)
    yield Subject("a triangle update, {} x {} x {}".format(*x.shape[1:]), _TriangleUpdate(128), x)


def mlp_blocks() -> Iterator[Subject]:
    """Yields the MLP blocks of three of transformers' models, for 16,384 tokens and without dropout."""
    from transformers import AutoConfig
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
    from transformers.models.llama.modeling_llama import LlamaMLP
    from transformers.models.phi3.modeling_phi3 import Phi3MLP

    def sized(kind: str, width: int, hidden: int) -> Any:
        return AutoConfig.for_model(kind, hidden_size=width, intermediate_size=hidden, resid_pdrop=0.0)

    blocks = {
        "GPT-2's, 768 x 3072, with GELU": (GPT2MLP(3072, sized("gpt2", 768, 3072)), 768),
        "Phi-3's, 1024 x 2816, with a gate in one product": (Phi3MLP(sized("phi3", 1024, 2816)), 1024),
        "Llama's, 2048 x 5632, with a gate of two products": (LlamaMLP(sized("llama", 2048, 5632)), 2048),
    }
    for name, (block, width) in blocks.items():
        yield Subject(name, block, torch.randn(16, 1024, width))
