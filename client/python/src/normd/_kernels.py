"""The native kernels, which come in a wheel of their own."""

import functools
from types import ModuleType

from ._version import __version__

CPU = -1

#: A type's name, a shape, and strides that count elements.
Layout = tuple[str, tuple[int, ...], tuple[int, ...]]


@functools.cache
def kernels() -> ModuleType:
    try:
        import normd_kernels
    except ModuleNotFoundError as error:
        raise ImportError(
            "running normd in this process needs the normd-kernels package. From a checkout of "
            "normd, run `pip install ./kernels/python`, or install the wheel from `./run wheel`."
        ) from error
    if getattr(normd_kernels, "version", str)() != __version__:
        raise ImportError(f"normd {__version__} needs normd-kernels of the same version")
    return normd_kernels


def device_name(device: int) -> str:
    return "the CPU" if device == CPU else f"cuda:{device}"
