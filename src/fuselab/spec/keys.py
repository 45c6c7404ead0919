"""The overrides as a command's help lists them. It loads no Hydra, so that help comes at once."""

from collections.abc import Iterable
from typing import NamedTuple


class Key(NamedTuple):
    """An override, with an example of its value."""

    name: str
    example: str
    meaning: str

    @property
    def is_switch(self) -> bool:
        """True if its values are true and false."""
        return self.example in ("true", "false")


SIZES = (
    Key("batch", "[16,128]", "one size or a list"),
    Key("in_features", "4096", "likewise"),
    Key("out_features", "4096", "likewise"),
)
VARIANTS = Key("variants", "[eager,tuned]", "names or globs")
WORKLOADS = Key("workloads", "[sigmoid*]", "names or globs")
BUILD_TIMEOUT = Key("build_timeout_s", "1800", "the longest that one build, or one run of ncu, may take")
MODE = Key("mode", "eval", "train judges a model in both modes and times that one; eval leaves it out")
BACKWARD = Key("backward", "true", "true judges and times a training step; auto judges a candidate's own gradients")
PRECISION = Key("precision", "bf16", "fp32, bf16 or fp16: the type of every model and floating input")
FILE_SIZE = Key("NAME", "[64,128]", "a top-level size in your file; sizes.NAME= if fuselab has a key of that name")
TRACKING = (
    Key("tracking.uri", "http://HOST:PORT", "MLflow's store; by default MLFLOW_TRACKING_URI, or ./mlflow.db"),
    Key("tracking.experiment", "mine", "MLflow's experiment"),
    Key("tracking.port", "5001", "the port of `fuselab ui`, which a report links to"),
)
MEASURING = (
    Key("out", "DIR", "the folder for the results; one that exists is resumed"),
    Key("device", "cpu", "auto, cpu, cuda or cuda:N"),
    Key("seed", "1", "seeds parameters and inputs"),
    Key("timed", "false", "false gives verdicts alone"),
    Key("trace", "false", "false leaves out each row's kernels and peak memory"),
    Key("timeout_s", "10", "the longest that one call may take"),
    BUILD_TIMEOUT,
    Key("timing.precision", "0.01", "sampling ends when the median's interval is within this share of it"),
    Key("timing.budget_s", "1", "or when a variant has had this long at a shape"),
    Key("timing.max_call_s", "2", "a manual GEMM, or a CPU's slow half type, that would take longer is skipped"),
    Key("cache_gib", "50", "the limit on the build cache"),
    Key("truths_gib", "4", "the limit on the float64 results that are kept on disk"),
    *TRACKING,
)
SHAPES = (
    Key("shapes.cpu", "[16x32x64]", "the shapes on a CPU, as BATCHxINxOUT"),
    Key("shapes.cuda", "[128x1024x512]", "and on a GPU"),
    Key("own_sizes", "true", "runs a MODEL.py at the sizes in its file"),
    Key("autotune_shapes", "[]", "where compiled_autotuned runs"),
    Key("sustained_shapes", "[]", "where variants are also timed under sustained load"),
)
JUDGING = (
    Key("shrink", "true", "makes the sizes smaller, until the reference is quick on a CPU"),
    Key("precision", "bf16", "fp32, tf32, fp16 or bf16; a half type casts the models and their inputs"),
    BACKWARD,
    Key("probes", "all", "other inputs to try: a list, all or none"),
    Key("strict", "true", "makes a candidate that fails a probe wrong"),
    Key("mapping", "[w:fc.weight]", "pairs a candidate's tensors with the reference's"),
    Key("confine", "false", "false lets candidates run with your rights"),
    Key("allow.read", "[DIR]", "files and folders that a confined candidate may read"),
    Key("allow.env", "[HF_*]", "environment variables that it sees"),
    Key("limits.memory_gib", "8", "the host's memory that it may use"),
    Key("limits.disk_gib", "8", "and the disk"),
)
EXPERIMENT = Key(
    "experiment", "smoke", "smoke, default, headline, depth or full: the shapes, and how long to time them"
)
PROBLEMS = Key("problems", "[1-20,33]", "numbers and ranges; all scores over whole levels")
PROFILE_CONFINE = Key("confine", "false", "is needed for a candidate, which runs under ncu with your rights")
BENCH_WORKLOADS = Key("workloads", "smallest", "of definitions: smallest, largest, numbers, ranges or uuids")

OF_SWEEP = (EXPERIMENT, WORKLOADS, VARIANTS, *SIZES, FILE_SIZE, *SHAPES, MODE, PRECISION, BACKWARD, *MEASURING)
OF_CHECK = (FILE_SIZE, *SIZES, VARIANTS, MODE, *JUDGING, *MEASURING)
OF_BENCH = (PROBLEMS, BENCH_WORKLOADS, *OF_CHECK)
OF_REPEAT = (*MEASURING, WORKLOADS, VARIANTS, *SIZES, FILE_SIZE, *SHAPES, MODE, *JUDGING, PROBLEMS)
OF_COMPARE = (Key("threshold", "0.05", "the least change that counts as faster or slower"),)
OF_PROFILE = (WORKLOADS, VARIANTS, *SIZES, BUILD_TIMEOUT, PROFILE_CONFINE)


def listing(keys: Iterable[Key]) -> str:
    """Lays the keys out in two columns."""
    examples = {f"{key.name}={key.example}": key.meaning for key in keys}
    width = max(map(len, examples))
    return "\n".join(f"  {example:<{width}}  {meaning}" for example, meaning in examples.items())
