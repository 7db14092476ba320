"""The API's messages, in a pool of their own so that they clash with no generated code."""

import functools
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

_FILES = descriptor_pb2.FileDescriptorSet.FromString(
    (resources.files(__package__) / "normd.binpb").read_bytes()
)
_CLASSES = message_factory.GetMessages(_FILES.file)


def message_class(name: str) -> Any:
    return _CLASSES[f"normd.v1.{name}"]


@functools.cache
def field_numbers(name: str) -> dict[str, int]:
    return {field.name: field.number for field in message_class(name).DESCRIPTOR.fields}


@functools.cache
def _enum_numbers(enum: str) -> dict[str, int]:
    values = (
        message_class("Tensor").DESCRIPTOR.file.pool.FindEnumTypeByName(f"normd.v1.{enum}").values
    )
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower(): int(value.number) for value in values[1:]}


def enum_value(enum: str, name: str) -> int:
    """The value for a short name, such as "silu" of "Activation"."""
    numbers = _enum_numbers(enum)
    if name not in numbers:
        raise ValueError(f"{name!r} is no {enum}; expected one of {', '.join(numbers)}")
    return numbers[name]
