"""Repeats a small call without encoding it again.

For a few KiB, building a request takes a large part of the call's time. Callers mostly repeat a
few norms and shapes, so everything in a request but its tensors' bytes is kept.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ._calls import Call, Norm, Places
from ._exchange import MOST_MESSAGE_BYTES
from ._tensors import DTYPES, Array
from ._wire import data_header

_MOST_TEMPLATES = 1024
_MOST_TENSOR_BYTES = 256 << 10


class _Template(NamedTuple):
    #: It holds no tensor, and can read the response to any request from this template.
    call: Call
    head: bytes
    #: What goes before each tensor's bytes.
    headers: list[bytes]


class Templates:
    def __init__(self, places: Places) -> None:
        self._places = places
        # None stands for a call that must be encoded each time.
        self._known: dict[tuple[object, ...], _Template | None] = {}

    def fill(
        self, method: str, norm: Norm, arguments: Mapping[str, Any]
    ) -> tuple[Call, bytes] | None:
        """Gives the request, and a call that reads its response, unless no template suits it."""
        key: list[object] = [method, *vars(norm).values()]
        arrays = {}
        for name, value in arguments.items():
            if value is None or name in ("timeout", "request_id"):
                continue
            if type(value) is np.ndarray and value.flags.c_contiguous:
                arrays[name] = value
                key += (name, value.dtype, value.shape)
            elif name == "outputs" and type(value) is list:
                key.append(tuple(value))
            elif name != "out" or value != {}:
                return None
        try:
            template = self._known[tuple(key)]
        except KeyError:
            template = self._make(method, norm, arguments, arrays)
            if len(self._known) >= _MOST_TEMPLATES:
                self._known.clear()
            self._known[tuple(key)] = template
        if template is None:
            return None
        pieces = [template.head]
        for header, array in zip(template.headers, arrays.values(), strict=True):
            pieces += (header, array.tobytes())
        return template.call, b"".join(pieces)

    def _make(
        self, method: str, norm: Norm, arguments: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> _Template | None:
        if "x" not in arrays or any(
            one.dtype not in DTYPES or one.nbytes > _MOST_TENSOR_BYTES for one in arrays.values()
        ):
            return None
        call = Call(method, norm, arguments, self._places)
        # Some arrays, such as lengths, travel as fields and not as tensors.
        if list(call.data) != list(arrays) or call.reply_bytes > MOST_MESSAGE_BYTES:
            return None
        call.drop_inputs()
        headers = [data_header(call.request, name, one.nbytes) for name, one in arrays.items()]
        return _Template(call, call.request.SerializeToString(), headers)
