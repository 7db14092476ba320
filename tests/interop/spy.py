"""Watches normd.torch's calls of the kernels."""

import contextlib
from typing import NamedTuple
from unittest import mock

from normd.torch._operator import native


class Call(NamedTuple):
    activation: str
    residual: bool
    #: Its shape, or None.
    addend: object


@contextlib.contextmanager
def kernel_calls():
    """Gives a list that gets each forward call which an accelerated module makes."""
    # The first call loads the native function.
    native.call(lambda *_: None, "the spy", None, None)
    seen, call = [], native.call

    def spy(planner, key, momentum, *tensors):
        results = call(planner, key, momentum, *tensors)
        if results and results[0]:
            residual, addend = tensors[3:5]
            shape = None if addend is None else addend.shape
            seen.append(Call(results[0][0].activation, residual is not None, shape))
        return results

    with mock.patch.object(native, "call", spy):
        yield seen
