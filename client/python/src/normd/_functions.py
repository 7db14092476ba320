"""The five norms, on the default client."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from ._client import Client
from ._local import Local
from ._operations import Operations
from ._tensors import Array

P = ParamSpec("P")


@functools.cache
def default_client() -> Client | Local:
    """The client of the module's own functions, made on first use from NORMD_SERVER."""
    return Local() if os.environ.get("NORMD_SERVER") == "local" else Client()


os.register_at_fork(after_in_child=default_client.cache_clear)


def _on_default_client(
    method: Callable[Concatenate[Operations[Array, Any], P], Array],
) -> Callable[P, Array]:
    @functools.wraps(method)
    def function(*args: P.args, **kwargs: P.kwargs) -> Array:
        return method(default_client(), *args, **kwargs)

    parameters = list(inspect.signature(method).parameters.values())
    function.__dict__["__signature__"] = inspect.Signature(parameters[1:])
    return function


batch_norm = _on_default_client(Operations.batch_norm)
group_norm = _on_default_client(Operations.group_norm)
instance_norm = _on_default_client(Operations.instance_norm)
layer_norm = _on_default_client(Operations.layer_norm)
rms_norm = _on_default_client(Operations.rms_norm)
