"""The five norms, on the default client."""

import functools
import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from ._client import Client, default_client
from ._tensors import Array

P = ParamSpec("P")


def _on_default_client(method: Callable[Concatenate[Client, P], Array]) -> Callable[P, Array]:
    @functools.wraps(method)
    def function(*args: P.args, **kwargs: P.kwargs) -> Array:
        return method(default_client(), *args, **kwargs)

    parameters = list(inspect.signature(method).parameters.values())
    function.__dict__["__signature__"] = inspect.Signature(parameters[1:])
    return function


batch_norm = _on_default_client(Client.batch_norm)
group_norm = _on_default_client(Client.group_norm)
instance_norm = _on_default_client(Client.instance_norm)
layer_norm = _on_default_client(Client.layer_norm)
rms_norm = _on_default_client(Client.rms_norm)
