from collections.abc import Sequence

# A device is the number of a GPU, or -1 for the CPU. Strides count elements.
_Layout = tuple[str, Sequence[int], Sequence[int]]  # A type's name, a shape and strides.

def plan(
    device: int,
    method: str,
    norm: dict[str, object],
    inputs: Sequence[tuple[str, _Layout]],
    outputs: Sequence[str],
    output_strides: Sequence[int],
    quant_scale: float,
    running_in_place: bool,
    shared_gpu: bool,
    /,
) -> tuple[object, list[tuple[str, _Layout]], int, str]:
    """Gives a plan, the outputs to allocate, the workspace's bytes and a description."""

def run(plan: object, stream: int, threads: int, workspace: int, /, *addresses: int) -> None:
    """The addresses are those of the inputs and then of the outputs, in their order for `plan`."""

def describe(capsule: object, name: str, /) -> tuple[int, int, _Layout]:
    """The address, device and layout of a DLPack capsule, which keeps its tensor."""

def allocate(device: int, size: int, /) -> tuple[object, int]:
    """GPU memory: its owner, and its address."""

def export(owner: object, address: int, device: int, layout: _Layout, /) -> object:
    """A DLPack capsule that keeps `owner` alive."""

def wait(device: int, /) -> None:
    """Waits for the work on the default stream."""
