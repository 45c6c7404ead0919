"""Turns Hydra overrides into a checked Config. The defaults, and what each key means, are in conf/."""

import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Annotated, Any, Literal

import pydantic
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from fuselab.spec.errors import UsageError, unknown
from fuselab.spec.overrides import as_typed, parse
from fuselab.spec.shapes import Gemm
from fuselab.verdicts import Precision
from fuselab.verdicts.probes import Probe, chosen_probes

MAX_SIZE = 2**30  # kernels count along one dimension in 32 bits
ONLY_FOR_CHECK = (
    "sizes",
    "mode",
    "mapping",
    "shrink",
    "probes",
    "strict",
    "confine",
    "allow",
    "limits",
)
# These keys change no result, and a tracking URI may hold a password.
NOT_RECORDED = {"out", "tracking", "threshold", "cache_gib", "truths_gib"}
LOCAL_STORE = "sqlite:///mlflow.db"
URI_START = re.compile(r"[\w+.-]+:|databricks|\$|$")  # a scheme, MLflow's one bare name, an interpolation, or nothing
_HYDRA = threading.Lock()


def _listed(value: Any) -> Any:
    """Takes one value for a list of one."""
    return value if isinstance(value, list) else [value]


def _shape(text: Any) -> list[int]:
    if not re.fullmatch(r"\d+x\d+x\d+", str(text)):
        raise ValueError("a shape is written BATCHxINxOUT, such as 128x1024x512")
    return [int(size) for size in text.split("x")]


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name):
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:0"])
    return name


def _pairing(text: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", text):
        raise ValueError("write OWN:REFERENCE, such as w1:fc1.weight, or w1:fc1.weight.T for a transposed one")
    return text


def _one_to_one(entries: list[str]) -> list[str]:
    own = [entry.partition(":")[0] for entry in entries]
    if len(set(own)) < len(own):
        raise ValueError("a candidate's tensor can be paired only once")
    return entries


def _existing(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
    if not (text and os.path.exists(path)):  # noqa: PTH110  (it raises for a name that is too long)
        raise ValueError("there is no such file or folder")
    return path


def _backward(value: Any) -> Any:
    if value != "auto" and not isinstance(value, bool):
        raise ValueError("give true, false or auto")
    return value


def _probes(value: Any) -> tuple[Probe, ...]:
    return () if value == "none" else chosen_probes(value if isinstance(value, list) else str(value))


Size = Annotated[int, Field(ge=1, le=MAX_SIZE, strict=True)]
Sizes = Annotated[list[Size], BeforeValidator(_listed), Field(min_length=1)]
Names = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
CheckedShape = Annotated[
    tuple[Size, Size, Size], BeforeValidator(_shape), AfterValidator(Gemm._make), PlainSerializer(str)
]
FileSizes = Annotated[list[Size | tuple[Size, ...]], BeforeValidator(_listed), Field(min_length=1)]
Pairings = Annotated[
    list[Annotated[str, AfterValidator(_pairing)]], BeforeValidator(_listed), AfterValidator(_one_to_one)
]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Group(pydantic.BaseModel):
    """A group of keys, which refuses any other."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Shapes(_Group):
    """The shapes that a sweep starts from, by back end."""

    cpu: list[CheckedShape] = Field(min_length=1)
    cuda: list[CheckedShape] = Field(min_length=1)


class Timing(_Group):
    """How long each variant is timed."""

    precision: float = Field(gt=0, lt=1)
    budget_s: Seconds
    max_call_s: Seconds


class Allow(_Group):
    """What a confined candidate gets beside what all do."""

    read: Annotated[list[Annotated[str, AfterValidator(_existing)]], BeforeValidator(_listed)]
    env: Annotated[list[str], BeforeValidator(_listed)]


class Limits(_Group):
    """How much a confined candidate may use, with its compilers."""

    memory_gib: Annotated[float, Field(gt=0, lt=2**20)] | None
    disk_gib: float = Field(gt=0, lt=2**20)


class Tracking(_Group):
    """Where the rows are logged in MLflow."""

    uri: Annotated[str, BeforeValidator(lambda uri: uri or LOCAL_STORE)]  # MLflow says which others it can use
    experiment: str = Field(min_length=1)
    port: Annotated[int, Field(ge=1, le=65535)] | None


class Config(_Group):
    """Every setting of a command."""

    workloads: Names
    variants: Names
    batch: Sizes | None
    in_features: Sizes | None
    out_features: Sizes | None
    shapes: Shapes
    own_sizes: bool
    autotune_shapes: list[CheckedShape]
    sustained_shapes: list[CheckedShape]
    device: Annotated[str, AfterValidator(_device)]
    seed: int = Field(ge=0, lt=2**32, strict=True)
    timeout_s: Seconds
    build_timeout_s: Seconds
    out: str | None
    timed: bool
    trace: bool
    timing: Timing
    sizes: dict[str, FileSizes]
    shrink: bool
    precision: Precision
    mode: Literal["train", "eval"]
    mapping: Pairings
    backward: Annotated[bool | Literal["auto"], BeforeValidator(_backward)]
    probes: Annotated[tuple[Probe, ...], BeforeValidator(_probes)] | None
    strict: bool
    confine: bool
    allow: Allow
    limits: Limits
    truths_gib: float = Field(ge=0, lt=2**20)
    problems: Names | None
    cache_gib: float = Field(ge=0)
    threshold: float = Field(gt=0, allow_inf_nan=False)
    tracking: Tracking


@contextmanager
def own_hydra(job_name: str = "app") -> Iterator[None]:
    """Initialises Hydra for the block. It has one global state, which a program that uses `Judge` gets back."""
    with _HYDRA:
        programs_own = GlobalHydra.instance().hydra
        GlobalHydra.instance().hydra = None
        try:
            with initialize_config_module("fuselab.conf", job_name=job_name, version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = programs_own


@contextmanager
def hydras_errors_as_usage() -> Iterator[None]:
    """Turns an error of Hydra's within the block into a UsageError with its first line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(str(error).splitlines()[0]) from None


def experiments() -> list[str]:
    """Lists the values of `experiment=`."""
    names = (file.name for file in files("fuselab.conf.experiment").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _keys(group: type[_Group], prefix: str = "") -> Iterator[str]:
    """Yields a group's keys, those of inner groups with a dot."""
    for name, field in group.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Group):
            yield from _keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _for_hydra(text: str, size_names: Collection[str] | None) -> str:
    """Checks one override, and rewrites it as Hydra needs it.

    Hydra itself answers a misspelt key by suggesting `+key=`, which would then be accepted and ignored.
    """
    override = parse(text)
    key = override.key_or_group
    if override.is_sweep_override():
        raise UsageError(f"{text}: write several values as a list, such as {key}=[a,b], or make jobs of them with -m")
    if size_names is None and key.partition(".")[0] in ONLY_FOR_CHECK:
        raise UsageError(f"{key} is an override of `fuselab check` only, and of `fuselab bench`")

    known_keys = ["experiment", *(known for known in _keys(Config) if known != "sizes")]
    if key not in known_keys:  # it can only be a size in a user's file
        name = key.removeprefix("sizes.")
        sizes = size_names or ()
        if name not in sizes or override.is_delete():
            raise unknown("key", name, [*known_keys, *sizes])
        _, _, value = text.partition("=")
        return f"++sizes.{name}={value}"

    if key == "experiment" and override.value() not in experiments():
        raise unknown("experiment", str(override.value()), experiments())
    if key == "tracking.uri" and not URI_START.match(str(override.value() or "")):
        raise UsageError(f"{text}: MLflow needs a URI, such as {LOCAL_STORE} or http://HOST:PORT")
    return as_typed(text)


def _start_from_recorded(composed: DictConfig, recorded: Mapping[str, Any], overridden: Sequence[str]) -> None:
    """Puts a sweep's recorded values in place of the defaults, but for the keys that were overridden."""
    if "experiment" in overridden:
        raise UsageError("a repeat has the shapes that were recorded; change them with batch= and the like")
    given = {key: OmegaConf.select(composed, key) for key in overridden}
    composed.merge_with({key: value for key, value in recorded.items() if key != "sizes"})
    sizes = {f"sizes.{name}": values for name, values in recorded.get("sizes", {}).items()}
    for key, value in (sizes | given).items():
        OmegaConf.update(composed, key, value, force_add=True)


def _validated(values: object) -> Config:
    try:
        return Config.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"][:2] if isinstance(part, str))  # less any place in a list
        value = "" if first["type"] == "missing" else f"={first['input']}"
        raise UsageError(f"{key}{value}: {first['msg'].removeprefix('Value error, ')}") from None


def load(
    overrides: Sequence[str], size_names: Collection[str] | None = None, recorded: Mapping[str, Any] | None = None
) -> Config:
    """Applies overrides to the defaults, or to the config that a sweep `recorded`, and checks the result.

    `size_names` are the top-level names of the user's files, which an override may set. None means that there is none.
    """
    texts = [_for_hydra(text, size_names) for text in overrides]
    with hydras_errors_as_usage():
        with own_hydra():
            composed = compose("config", texts)
        if recorded:
            _start_from_recorded(composed, recorded, [parse(text).key_or_group for text in texts])
        values = OmegaConf.to_container(composed, resolve=True)
    return _validated(values)
