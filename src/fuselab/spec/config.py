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
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from fuselab.spec.errors import UsageError, unknown, without_password
from fuselab.spec.shapes import Gemm
from fuselab.verdicts import Precision

MAX_SIZE = 2**30  # kernels count along one dimension in 32 bits
ONLY_FOR_CHECK = ("sizes", "precision", "mode", "mapping", "shrink")
# They change no result, and a tracking URI may hold a password.
NOT_RECORDED = {"out", "tracking", "threshold", "cache_gib"}
TEXTS, NAMES = ("out", "tracking.uri", "tracking.experiment"), ("variants", "workloads")  # of keys; never numbers
LOCAL_STORE = "sqlite:///mlflow.db"
_HYDRA = threading.Lock()


def _listed(value: Any) -> Any:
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


def _problem_range(text: str) -> str:
    if not re.fullmatch(r"all|[0-9]{1,9}(-[0-9]{1,9})?", text):
        raise ValueError("give numbers and ranges, such as 70, 1-20 or [1-20,33], or all")
    return text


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
ProblemRanges = Annotated[
    list[Annotated[str, AfterValidator(_problem_range)]], BeforeValidator(_listed), Field(min_length=1)
]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Group(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Shapes(_Group):
    cpu: list[CheckedShape] = Field(min_length=1)
    cuda: list[CheckedShape] = Field(min_length=1)


class Timing(_Group):
    precision: float = Field(gt=0, lt=1)
    budget_s: Seconds
    max_call_s: Seconds


class Tracking(_Group):
    uri: Annotated[str, BeforeValidator(lambda uri: uri or LOCAL_STORE)]  # MLflow says which others it can use
    experiment: str = Field(min_length=1)
    port: int = Field(ge=1, le=65535)


class Config(_Group):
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
    problems: ProblemRanges | None
    cache_gib: float = Field(ge=0)
    threshold: float = Field(gt=0, allow_inf_nan=False)
    tracking: Tracking


@contextmanager
def own_hydra(job_name: str = "app") -> Iterator[None]:
    """Hydra has one global state, which a program that uses `Judge` may have initialised for itself."""
    with _HYDRA:
        state = GlobalHydra.instance()
        theirs, state.hydra = state.hydra, None
        try:
            with initialize_config_module("fuselab.conf", job_name=job_name, version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = theirs


def experiments() -> list[str]:
    names = (file.name for file in files("fuselab.conf.experiment").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _keys(group: type[_Group], prefix: str = "") -> Iterator[str]:
    for name, field in group.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Group):
            yield from _keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _parsed(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        return None


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _written(value: Any) -> str:
    """Writes a Python value in Hydra's grammar."""
    if isinstance(value, str | os.PathLike):
        return quoted(os.fspath(value).replace("${", "\\${"))
    if isinstance(value, Sequence):
        return f"[{','.join(map(_written, value))}]"
    return "null" if value is None else str(value)


def as_overrides(keywords: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Writes keyword arguments as overrides. A dict stands for a group."""
    overrides = []
    for key, value in keywords.items():
        if isinstance(value, Mapping):
            overrides += as_overrides(value, f"{prefix}{key}.")
        else:
            overrides.append(f"{prefix}{key}={_written(value)}")
    return overrides


def _as_typed(text: str) -> str:
    """Quotes a path or a name in which Hydra would find a number (1.10), several values (a,b) or an error."""
    key, equals, value = text.partition("=")
    if key.lstrip("+") in NAMES and not re.search(r"""['"()\\$]""", value):
        return key + equals + re.sub(r"[^\[\],\s]([^\[\],]*[^\[\],\s])?", lambda name: quoted(name[0]), value)
    if key.lstrip("+") not in TEXTS or not equals:
        return text
    found = _parsed(text)
    is_text = found and not found.is_sweep_override() and isinstance(found.value(), str | None)
    return text if is_text else f"{key}={quoted(value)}"


def parse(text: str) -> Override:
    if not (override := _parsed(_as_typed(text))):
        hint = "write key=value, and put a value with special characters in quotes: \"variants='a(1)'\""
        raise UsageError(f"cannot read the override {without_password(text)!r}: {hint}")
    return override


def paths_and_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """A word with = in it is an override, unless a file has that name."""
    overrides = {word for word in words if "=" in word and not os.path.lexists(word)}
    return [word for word in words if word not in overrides], [word for word in words if word in overrides]


def _checked(text: str, size_names: Collection[str] | None) -> str:
    """Hydra answers a misspelt key by suggesting `+key=`, which would then be accepted and ignored."""
    override, keys = parse(text), ["experiment", *(key for key in _keys(Config) if key != "sizes")]
    key = override.key_or_group
    if override.is_sweep_override():
        raise UsageError(f"{text}: write several values as a list, such as {key}=[a,b], or make jobs of them with -m")
    if size_names is None and key.partition(".")[0] in ONLY_FOR_CHECK:
        raise UsageError(f"{key} is an override of `fuselab check` only, and of `fuselab bench`")
    if key not in keys:
        if (name := key.removeprefix("sizes.")) not in (size_names or ()) or override.is_delete():
            raise unknown("key", name, [*keys, *(size_names or ())])
        return f"++sizes.{name}={text.partition('=')[2]}"
    if key == "experiment" and override.value() not in experiments():
        raise unknown("experiment", str(override.value()), experiments())
    if key == "tracking.uri" and not re.match(r"[\w+.-]+:|databricks|\$|$", str(override.value() or "")):
        raise UsageError(f"{text}: MLflow needs a URI, such as {LOCAL_STORE} or http://HOST:PORT")
    return _as_typed(text)


def load(
    overrides: Sequence[str], size_names: Collection[str] | None = None, recorded: Mapping[str, Any] | None = None
) -> Config:
    """`size_names` are a reference file's top-level names. `recorded` is a sweep's config, in place of the defaults."""
    texts = [_checked(text, size_names) for text in overrides]
    try:
        with own_hydra():
            composed = compose("config", texts)
        if recorded:
            given = {key: OmegaConf.select(composed, key) for key in (parse(text).key_or_group for text in texts)}
            if "experiment" in given:
                raise UsageError("a repeat has the shapes that were recorded; change them with batch= and the like")
            composed.merge_with({key: value for key, value in recorded.items() if key != "sizes"})
            for key, value in ({f"sizes.{name}": v for name, v in recorded.get("sizes", {}).items()} | given).items():
                OmegaConf.update(composed, key, value, force_add=True)
        return Config.model_validate(OmegaConf.to_container(composed, resolve=True))
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(str(error).splitlines()[0]) from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"][:2] if isinstance(part, str))
        value = "" if first["type"] == "missing" else f"={first['input']}"
        raise UsageError(f"{key}{value}: {first['msg'].removeprefix('Value error, ')}") from None
