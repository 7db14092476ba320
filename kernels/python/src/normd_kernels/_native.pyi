from collections.abc import Callable, Hashable, Sequence
from typing import Any

# A device is the number of a GPU, or -1 for the CPU. Strides count elements.
_Layout = tuple[str, Sequence[int], Sequence[int]]  # A type's name, a shape and strides.

def plan(
    device: int,
    method: str,
    norm: dict[str, object],
    inputs: Sequence[tuple[str, _Layout] | None],
    outputs: Sequence[str],
    output_strides: Sequence[int],
    quant_scale: float,
    running_in_place: bool,
    shared_gpu: bool,
    /,
) -> tuple[object, list[tuple[str, _Layout]], int]:
    """Gives a plan, the outputs to allocate and the workspace's bytes.

    `inputs` has a place for each array that `call` will get, and None for one that is no input.
    """

def call(
    planner: Callable[..., tuple[Any, ...] | None],
    settings: Hashable,
    momentum: float | None,
    /,
    *arrays: object,
) -> tuple[Any, ...] | None:
    """Runs the kernels, or gives None if they cannot take the arrays.

    An array is None, a tensor of a type given to `take_tensors_of`, or a named tuple that starts
    with an address, a device and a layout. `planner(settings, *arrays)` is asked only for settings
    and layouts that are new. It gives None, or a tuple of these four:

    - A result of `plan`.
    - A tuple with a source for each output of the plan, and then for the workspace. A source is a
      function that makes an array, or the index of one of `arrays`. Any None is passed over.
    - A function that gives the stream, or on the CPU the threads. None is the tensors' stream.
    - A note, which may be anything.

    The result has the note, and then for each source the array that it made, or else None.
    """

def take_tensors_of(kind: type, /) -> None:
    """Has `call` read tensors of exactly this type of PyTorch's, through DLPack's exchange API."""

def operands() -> list[tuple[int, str, bool, bool, str, str]]:
    """The operand table, with a row for each method and kind that can use an operand.

    A row has the operand's number and name, whether it is an input, whether a response confirms it
    in `applied`, the method and the kind.
    """

def allocate(device: int, size: int, /) -> tuple[object, int]:
    """GPU memory: its owner, and its address."""

def export(
    address: int, device: int, layout: _Layout, owner: object, versioned: bool, copied: bool, /
) -> object:
    """A DLPack capsule that keeps `owner` alive."""

def copy(device: int, target: int, source: int, size: int, /) -> None:
    """Copies to, from or within a GPU, after the work on its default stream, and waits."""

def wait(device: int, stream: int, /) -> None: ...
def version() -> str: ...
