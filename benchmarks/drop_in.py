"""Prints the wall-clock speed-up of fuselab.nn over plain PyTorch, as Markdown tables."""

import argparse
from collections.abc import Callable, Iterable, Iterator

import torch

import fuselab.nn
import operators
import subjects
import tables
from errors import relative_errors, step, truths_of
from subjects import Subject

WAYS: dict[str, tables.Way] = {"enable": tables.by_enable, "accelerate": tables.by_accelerate}


class Benchmark:
    """Has a method for each section, which prints its tables."""

    def __init__(self, given: argparse.Namespace) -> None:
        self.given = given
        self.gpu = given.device == "cuda"
        self.way = WAYS[given.way]

    def _made(self, made: Iterator[Subject]) -> Iterator[Subject]:
        """Makes each subject on the device. It is the default only meanwhile, since a default slows every call."""
        while True:
            with torch.device(self.given.device):
                subject = next(made, None)
            if subject is None:
                return
            yield subject

    def layers(self) -> None:
        """Linear layers of fixed shapes."""
        tables.each("Linear, batch x in x out", self._made(subjects.layers(gpu=self.gpu)), self.way, burst_s=0.03)

    def fused(self) -> None:
        """A layer with its epilogue inside. Only its inference is fused."""
        tables.each("LinearSigmoidResidual", self._made(subjects.fused_layers()), tables.by_fusing, burst_s=0.03)

    def data(self) -> None:
        """A Linear layer on data that tests the fp64 fallback."""
        shape = self.given.data_shape or ((2048, 4096, 4096) if self.gpu else (256, 1024, 1024))
        tables.each("data, at {} x {} x {}".format(*shape), self._made(subjects.data(*shape)), self.way, burst_s=0.01)

    def batched(self) -> None:
        """Batched products of fixed shapes."""
        chosen = self._made(operators.batched_products(gpu=self.gpu))
        tables.each("bmm, matrices x rows x in x out", chosen, tables.by_enable, burst_s=0.03)

    def attention(self) -> None:
        """Attention at fixed shapes, and then with masks and awkward data. We have none for a CPU."""
        if self.gpu:
            _with_errors("attention, batch x heads x length x depth", self._made(operators.attention()))
            _with_errors("attention at 4 x 16 x 2048 x 64", self._made(operators.kinds_of_attention(4, 16, 2048, 64)))

    def models(self) -> None:
        """Whole models, without a compiler."""
        tables.each("model", self._made(subjects.models(gpu=self.gpu)), self.way, burst_s=0.03)

    def compiled(self) -> None:
        """Whole models' training steps, against Inductor too."""
        import compiled  # seconds of imports

        chosen = self._made(subjects.models_to_compile(gpu=self.gpu))
        tables.table("training step", compiled.COLUMNS, map(compiled.row, chosen))

    def halves(self) -> None:
        """MLP blocks in bf16 under the back end, which takes half types on a GPU only."""
        import compiled

        if self.gpu:
            tables.table(
                "MLP block in bf16", tables.MODES, map(compiled.half_type_row, self._made(subjects.mlp_blocks()))
            )

    def random(self) -> None:
        """Random shapes, for the dispatch heuristic's worst case."""
        count, seed = self.given.shapes, self.given.seed
        layers = self._made(subjects.random_layers(count, seed, gpu=self.gpu))
        tables.summary(f"{count} random layers", layers, self.way, burst_s=0.003)
        batched = self._made(operators.random_batched_products(count, seed, gpu=self.gpu))
        tables.summary(f"{count} random batched products", batched, tables.by_enable, burst_s=0.003)
        if self.gpu:
            attention = self._made(operators.random_attention(count, seed))
            tables.summary(f"{count} random calls of attention", attention, tables.by_enable, burst_s=0.003)


SECTIONS: dict[str, Callable[[Benchmark], None]] = {
    name: method for name, method in vars(Benchmark).items() if callable(method) and not name.startswith("_")
}


def _with_errors(title: str, chosen: Iterable[Subject]) -> None:
    """Prints a table of speed-ups under `enable`, with the errors of the output and of the gradients."""

    def row(subject: Subject) -> list[str]:
        gradient = torch.randn_like(subject.model(subject.x))
        truths = truths_of(subject, gradient)
        theirs = relative_errors(step(subject.model, subject.x, gradient), truths)
        with fuselab.nn.enable():
            ours = relative_errors(step(subject.model, subject.x, gradient), truths)
        return [subject.name, *tables.speed_ups(subject, tables.by_enable, burst_s=0.03), ours, theirs]

    tables.table(title, [*tables.MODES, "our errors", "PyTorch's errors"], map(row, chosen))


def main() -> None:
    """Runs the sections that the command line asks for."""
    parser = argparse.ArgumentParser(prog="make benchmark ARGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--way", choices=WAYS, default="enable", help="how layers and models get our kernels")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", type=int, default=300, help="how many random ones")
    parser.add_argument("--data-shape", type=int, nargs=3, metavar=("BATCH", "IN", "OUT"))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.manual_seed(given.seed)
    benchmark = Benchmark(given)
    where = torch.cuda.get_device_name() if benchmark.gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"Speed-up over plain PyTorch, and our time, on {where} with torch {torch.__version__}.")
    for name in given.only:
        SECTIONS[name](benchmark)


if __name__ == "__main__":
    main()
