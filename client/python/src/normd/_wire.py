"""Puts tensors' bytes into messages and takes them out, which protobuf would do with copies."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from ._proto import field_numbers, message_class

Data = bytes | memoryview

_TENSOR_DATA = field_numbers("Tensor")["data"]
# Up to this size, protobuf's copies cost less than walking a message in Python.
_SHORT_BYTES = 64 << 10


@functools.lru_cache(1024)
def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a message or bytes field."""
    header = bytearray()
    for value in (number << 3 | 2, length):
        rest = value
        while rest > 127:
            header.append(rest & 127 | 128)
            rest >>= 7
        header.append(rest)
    return bytes(header)


def data_header(message: Any, name: str, length: int) -> bytes:
    """What precedes `length` bytes of data for the message's tensor of that name."""
    inner = field_header(_TENSOR_DATA, length)
    return field_header(field_numbers(message.DESCRIPTOR.name)[name], len(inner) + length) + inner


def with_data(message: Any, data: Mapping[str, Data]) -> list[Data]:
    """The pieces of `message`, with `data` in the tensors of those names."""
    pieces: list[Data] = [message.SerializeToString()]
    # A field that comes again is merged into its first occurrence.
    for name, payload in data.items():
        pieces += (data_header(message, name, len(payload)), payload)
    return pieces


def _read_varint(view: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while view[at] > 127:
        value |= (view[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | view[at] << shift, at + 1


def _fields(view: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its whole encoding, and its value."""
    end = 0
    while (start := end) < len(view):
        tag, at = _read_varint(view, start)
        if tag & 7 == 0:
            end = _read_varint(view, at)[1]
        elif tag & 7 == 2:
            length, at = _read_varint(view, at)
            end = at + length
        else:
            end = at + (8 if tag & 7 == 1 else 4)
        yield tag >> 3, view[start:end], view[at:end]


def take_field(encoded: Data, number: int) -> tuple[bytes, Data]:
    """A message without one of its bytes fields, and that field's value."""
    rest = []
    taken: Data = b""
    for found, whole, value in _fields(memoryview(encoded)):
        if found == number:
            taken = value
        else:
            rest.append(whole)
    return b"".join(rest), taken


def parse(name: str, encoded: bytes) -> tuple[Any, dict[str, Data]]:
    """A message, and the data of its tensors. A tensor that is not listed holds its own."""
    kind = message_class(name)
    if len(encoded) <= _SHORT_BYTES:
        return kind.FromString(encoded), {}
    rest: list[Data] = []
    data: dict[str, Data] = {}
    for number, whole, value in _fields(memoryview(encoded)):
        field = kind.DESCRIPTOR.fields_by_number.get(number)
        if field is None or field.message_type is not message_class("Tensor").DESCRIPTOR:
            rest.append(whole)
            continue
        description, payload = take_field(value, _TENSOR_DATA)
        rest += (field_header(number, len(description)), description)
        if payload:
            data[field.name] = payload
    return kind.FromString(b"".join(rest)), data
