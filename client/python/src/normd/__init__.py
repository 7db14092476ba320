"""A client for normd. docs/python.md is its manual."""

from ._aio import AsyncClient, AsyncStream
from ._calls import Norm, Result, Sync
from ._client import Client
from ._connection import Tls
from ._errors import Error, InvalidArgumentError, NotFoundError
from ._functions import batch_norm, default_client, group_norm, instance_norm, layer_norm, rms_norm
from ._local import Local, merge_shards
from ._shared import SharedMemory
from ._stream import Stream
from ._tensors import Handle, InRegion
from ._version import __version__ as __version__

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "Error",
    "Handle",
    "InRegion",
    "InvalidArgumentError",
    "Local",
    "Norm",
    "NotFoundError",
    "Result",
    "SharedMemory",
    "Stream",
    "Sync",
    "Tls",
    "batch_norm",
    "default_client",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "merge_shards",
    "rms_norm",
]
