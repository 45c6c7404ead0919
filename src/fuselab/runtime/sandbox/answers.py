"""Writes a sandbox's answers as JSON, and reads them without trusting them.

A dataclass travels as an object with its class's name. The reader makes only those classes that the expected type can
hold, and checks every field against its annotation.
"""

import base64
import dataclasses
import functools
import json
import typing
from collections.abc import Iterator
from typing import Any

import pydantic

from fuselab.runtime.serving import Answer, Done, Raised
from fuselab.verdicts.endings import Garbled, Invalid, SetUpFailed, Skipped, Unjudged

CLASS = "class"  # a key that no field can have
LONGEST_TEXT = 2**21
LARGEST = {int: 2**63, float: 1e39}  # what a table can hold, and any float32
CHECKS = pydantic.ConfigDict(arbitrary_types_allowed=True, str_max_length=LONGEST_TEXT)
NoResult = Raised | Invalid | SetUpFailed | Skipped | Unjudged  # the other ways in which a task may end


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {CLASS: "bytes", "base64": base64.b64encode(value).decode()}
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {CLASS: type(value).__name__, **{field.name: getattr(value, field.name) for field in fields}}


def encode(answer: Answer) -> bytes:
    """Writes an answer. A result stands alone in a list."""
    value = [answer.result] if isinstance(answer, Done) else answer
    return json.dumps(value, default=_as_json, ensure_ascii=False).encode(errors="replace")


def _classes_in(annotation: Any, seen: set[type]) -> Iterator[type]:
    """Yields fuselab's classes that a value of that type may hold, however deep."""
    for argument in typing.get_args(annotation):
        yield from _classes_in(argument, seen)
    if not isinstance(annotation, type) or annotation in seen or not annotation.__module__.startswith("fuselab."):
        return
    seen.add(annotation)
    if not issubclass(annotation, pydantic.BaseModel):  # a record travels as a plain object
        is_abstract = annotation.__subclasses__() and not dataclasses.is_dataclass(annotation)
        if not is_abstract:
            yield annotation
        for inner in (*typing.get_type_hints(annotation).values(), *annotation.__subclasses__()):
            yield from _classes_in(inner, seen)


@functools.cache
def _classes_by_name(annotation: Any) -> dict[str, type]:
    return {kind.__name__: kind for kind in _classes_in(annotation, set())}


@functools.cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(tuple[annotation], config=CHECKS)  # within a container, a dataclass takes the config


def _checked(annotation: Any, value: Any) -> Any:
    return _adapter(annotation).validate_python((value,))[0]


def _bounded(text: str) -> float:
    """Reads a number, and refuses NaN or one that is too large."""
    number = json.loads(text)
    if not abs(number) < LARGEST[type(number)]:
        raise ValueError(text)
    return number


def decode(message: bytes, returns: Any) -> Answer:
    """Reads the answer to a task that `returns` that type. Anything else is `Garbled`."""
    classes = _classes_by_name(returns) | _classes_by_name(NoResult)

    def revived(fields: dict[str, Any]) -> Any:
        name = fields.pop(CLASS, None)
        if name is None:
            return fields
        if name == "bytes":
            return base64.b64decode(fields["base64"])
        kind = classes[name]
        return _checked(kind, fields) if dataclasses.is_dataclass(kind) else kind()

    try:
        value = json.loads(
            message.decode(), object_hook=revived, parse_float=_bounded, parse_int=_bounded, parse_constant=_bounded
        )
        if isinstance(value, list):
            (result,) = value
            return Done(_checked(returns, result))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return Garbled()
    return value if isinstance(value, NoResult) else Garbled()


def learn(*annotations: Any) -> None:
    """Builds the validators for those types ahead, so that the processes that are forked from this one need not."""
    for annotation in annotations:
        _adapter(annotation)
        for kind in filter(dataclasses.is_dataclass, _classes_by_name(annotation).values()):
            _adapter(kind)
