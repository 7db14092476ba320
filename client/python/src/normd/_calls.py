"""Builds tensor requests, and reads their responses."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np

from ._arrays import View, as_input, as_lengths, as_shard, flatten, is_dense, on_host, row_major
from ._errors import make_error
from ._proto import enum_value, field_numbers, message_class
from ._targets import FULL_OUTPUTS, RUNNING, Target, check_apart, check_outputs
from ._tensors import (
    DTYPES,
    Array,
    Handle,
    InRegion,
    Tensor,
    as_bytes,
    decode,
    describe_place,
    in_memory_order,
    new_data,
    to_handle,
)
from ._wire import Data, with_data

ActivationName = Literal["relu", "leaky_relu", "silu", "gelu", "gelu_tanh", "relu6", "hardswish"]


@dataclass(frozen=True)
class Norm:
    """The API's NormDescriptor. None takes the server's default."""

    kind: Literal["batch", "batch_per_activation", "group", "instance", "layer", "rms"]
    layout: Literal["channels_first", "channels_last"] | None = None
    groups: int | None = None
    axes: int | Sequence[int] | None = None
    epsilon: float | None = None
    mode: Literal["training", "inference"] | None = None
    momentum: float | None = None
    biased_running_variance: bool | None = None
    activation: ActivationName | None = None
    activation_alpha: float | None = None
    output_dtype: Literal["float32", "float16", "bfloat16", "float64", "int8"] | None = None
    output_quant_scale: float | None = None
    scale_offset: float | None = None

    def __post_init__(self) -> None:
        # A norm keys caches, so it must not hold a tensor, whose value can change.
        for name, value in vars(self).items():
            if value is not None and name != "axes" and hasattr(value, "item"):
                object.__setattr__(self, name, value.item())
        if isinstance(self.axes, int | np.integer):
            object.__setattr__(self, "axes", (int(self.axes),))
        elif self.axes is not None:
            object.__setattr__(self, "axes", tuple(map(operator.index, self.axes)))


@dataclass(frozen=True)
class Sync:
    """Makes a batch, group or instance norm one rank of a group that meets on the server."""

    group_id: str
    rank: int
    size: int
    sequence: int = 0


class Arguments(TypedDict, total=False):
    """The optional fields of a request, and five more."""

    scale: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    addend: Tensor | None
    dsum: Tensor | None
    lengths: Sequence[int] | Array | None
    running_mean: Tensor | None
    running_variance: Tensor | None
    saved_mean: Tensor | None
    saved_inv_variance: Tensor | None
    saved_y: Tensor | None
    outputs: Sequence[str]
    sync: Sync | None
    #: Each rank's array from the method of that name, with three values for each statistic.
    moments: Sequence[Array]
    gradient_sums: Sequence[Array]
    #: The size of a step of an int8 x.
    quant_scale: float
    #: Outputs that stay on the server, as Result.handles.
    keep: Sequence[str]
    #: Where to put outputs.
    out: Mapping[str, Array | InRegion]
    #: Seconds for this call and its retries, in place of the client's. math.inf is no limit.
    timeout: float | None
    #: Names the call in the server's log: up to 128 ASCII characters, with no space.
    request_id: str | None


@dataclass
class Result:
    """A response. Its arrays are also attributes, such as `result.y`."""

    arrays: dict[str, Array]
    handles: dict[str, Handle]
    #: The API's Timing message, or None from Local.
    timing: Any

    def __getattr__(self, name: str) -> Array:
        arrays: dict[str, Array] = self.__dict__.get("arrays", {})
        if name not in arrays:
            raise AttributeError(f"the call gave no array {name!r}, only {', '.join(arrays)}")
        return arrays[name]


@dataclass(frozen=True)
class Places:
    """What a client knows of tensors that are not in messages."""

    locate: Callable[[Array], InRegion | None]
    delete: Callable[[str], None]


_ENUMS = {
    "kind": "NormKind",
    "layout": "Layout",
    "mode": "Mode",
    "activation": "Activation",
    "output_dtype": "DataType",
}
_SHARDS = {
    "moments": ("mean", "centered_sum_of_squares"),
    "gradient_sums": ("sum_dy", "sum_dy_x_hat"),
}
# A server that predates a field ignores it. So it must confirm in `applied` each one that came
# after the first release, whose fields end at these numbers.
_LAST_FIRST_FIELDS = {
    "NormDescriptor": 12,
    "ForwardRequest": 12,
    "BackwardRequest": 16,
    "ComputeMomentsRequest": 2,
    "ComputeGradientSumsRequest": 9,
}


def _to_apply(*messages: Any) -> list[str]:
    return [
        field.name
        for message in messages
        for field, _ in message.ListFields()
        if field.number > _LAST_FIRST_FIELDS[message.DESCRIPTOR.name]
    ]


def tensors_of(response: Any) -> dict[str, Any]:
    kind = message_class("Tensor")
    return {field.name: value for field, value in response.ListFields() if isinstance(value, kind)}


class Shard(np.ndarray[Any, Any]):
    """A group or instance norm's shard, by which a server can tell a rank of another shape."""

    extents: Any = None


def _decode_shard(name: str, message: Any) -> Array:
    first, second = (list(getattr(message, part)) for part in _SHARDS[name])
    array = np.array([[message.count] * len(first), first, second], np.float64).T
    if not message.HasField("extents"):
        return array
    shard = array.view(Shard)
    shard.extents = message.extents
    return shard


def _encode_shard(name: str, given: Any) -> dict[str, Any]:
    (first, second), shard = _SHARDS[name], as_shard(on_host(given, name), name)
    return {
        "extents": given.extents if isinstance(given, Shard) else None,
        "count": int(shard[0, 0]) if len(shard) else 0,
        first: shard[:, 1].tolist(),
        second: shard[:, 2].tolist(),
    }


class Call:
    """One request. `request` describes its tensors, and `data` has views of the caller's bytes."""

    def __init__(
        self, method: str, norm: Norm, arguments: Mapping[str, Any], places: Places
    ) -> None:
        self.method = method
        self._places = places
        given = {name: value for name, value in arguments.items() if value is not None}
        out: Mapping[str, Any] = given.pop("out", {})
        self.targets = {
            name: Target(one, name) for name, one in out.items() if not isinstance(one, InRegion)
        }
        check_apart(self.targets)
        self._running = {name: given.get(name) for name in RUNNING if name in self.targets}
        x = given["x"] = as_input(given["x"], "x")
        keep, quant_scale = given.pop("keep", ()), given.pop("quant_scale", 0)
        self.timeout: float | None = given.pop("timeout", None)
        self.request_id: str | None = given.pop("request_id", None)
        if unknown := given.keys() - field_numbers(f"{method}Request").keys():
            raise TypeError(f"{method} takes no {', '.join(sorted(unknown))}")
        self.stateful = "sync" in given
        self._samples = "lengths" in given and any(x.shape[:1])
        self.data: dict[str, Data] = {}
        self._inputs: list[Array] = []
        fields = {name: self._encode(name, value) for name, value in given.items()}
        fields["x"]["quant_scale"] = quant_scale
        fields["norm"] = {
            name: enum_value(_ENUMS[name], value) if name in _ENUMS else value
            for name, value in vars(norm).items()
            if value is not None
        }
        self.request = message_class(f"{method}Request")(**fields)
        self._to_apply = _to_apply(self.request, self.request.norm)
        for name in keep:
            self._place(name).keep.SetInParent()
        for name, given_target in out.items():
            self._direct(name, self.targets.get(name, given_target), x, norm)
        self.input_bytes = sum(map(len, self.data.values()))
        # This is a generous guess: two outputs of the shape of x, or one and its statistics.
        widest = max(x.dtype.itemsize, np.dtype(norm.output_dtype or x.dtype).itemsize)
        inline = method in ("Forward", "Backward") and not self.request.placements
        self.reply_bytes = 2 * math.prod(x.shape) * widest if inline else 0

    def _encode(self, name: str, value: Any) -> Any:
        if name == "outputs":
            return [enum_value("Output", output) for output in value]
        if name == "output_strides":
            return value
        if name == "lengths":
            lengths = as_lengths(on_host(value, name)).tolist()
            if not lengths and self._samples:
                raise ValueError("lengths is empty; expected one length for each sample")
            return lengths
        if name == "sync":
            return dataclasses.asdict(value)
        if name in _SHARDS:
            if len(value) == 0:
                raise ValueError(f"{name} is empty; expected an entry for each rank")
            return [_encode_shard(name, shard) for shard in value]
        value = as_input(value, name)
        if isinstance(value, np.ndarray):
            value = self._places.locate(value) or value
        if isinstance(value, Handle | InRegion):
            self.stateful = True
            return describe_place(value, name)
        self._inputs.append(value)
        description, self.data[name] = flatten(value, name)
        return description

    def _place(self, name: str) -> Any:
        self.stateful = True
        return self.request.placements.add(output=enum_value("Output", name))

    def _direct(self, name: str, target: Target | InRegion, x: Tensor, norm: Norm) -> None:
        """Has the server write y or dx straight into a region. Any other is copied there."""
        if isinstance(target, Target) and isinstance(target.memory, View):
            raise TypeError(f"the array for {name} is on a GPU; expected it on the CPU")
        if name not in FULL_OUTPUTS:
            if isinstance(target, InRegion):
                raise TypeError(f"out[{name!r}] is an InRegion; expected an array")
            return
        dtype = (name != "sum" and norm.output_dtype) or x.dtype.name
        if isinstance(target, InRegion):
            if (target.shape, target.dtype.name) != (x.shape, dtype):
                raise ValueError(
                    f"out for {name} is {target.dtype} {target.shape}; expected {dtype} {x.shape}"
                )
            place = target
        else:
            target.check(dtype, x.shape)
            memory: Any = target.memory
            # The server would fill the gaps of a strided view with zeros.
            located = target.is_own_memory and is_dense(memory) and self._places.locate(memory)
            if not located:
                return
            place = located
        strides = place.strides or row_major(place.shape)
        if self.request.output_strides and tuple(self.request.output_strides) != strides:
            raise ValueError(f"out for {name} has strides of its own; expected those of the other")
        self.request.output_strides[:] = strides
        region = self._place(name).region
        region.name, region.offset = place.region, place.offset

    def copy_inputs(self) -> None:
        """For a call that is sent later, when the caller may have changed its arrays."""
        self.data = {name: bytes(data) for name, data in self.data.items()}

    def read_running_pair(self) -> None:
        """Call it once it is this call's turn, since those before it have changed the pair."""
        for name in self._running.keys() & self.data.keys():
            self.data[name] = flatten(on_host(self._running[name], name), name)[1]

    def drop_inputs(self) -> None:
        """For a call that is kept only to read responses."""
        self.data, self._inputs = {}, []

    def pieces(self) -> list[Data]:
        """Joined, these are the request as one message."""
        return with_data(self.request, self.data)

    def check(self, response: Any) -> None:
        """Refuses a response that cannot be used, before any of it is written."""
        for name in self._to_apply:
            if name not in response.applied:
                raise make_error(
                    "UNIMPLEMENTED",
                    f"the server did not apply {name}, so its answer is wrong; expected a newer "
                    "server",
                )
        if self.targets:
            given = {name: one for name, one in tensors_of(response).items() if not one.handle}
            layouts = {
                name: (DTYPES[one.dtype - 1].name, tuple(one.shape)) for name, one in given.items()
            }
            check_outputs(self.targets, layouts)

    def memory_for(self, name: str, description: Any) -> memoryview:
        """Where an output's chunks go. That is the caller's `out`, if it is laid out to suit."""
        memory, target = new_data(description), self.targets.get(name)
        if target is None or not target.is_own_memory or name in RUNNING:
            return memory
        like = decode(description, memory)
        own: Any = target.memory
        if (
            (own.dtype, own.shape, own.strides) != (like.dtype, like.shape, like.strides)
            or own.nbytes != len(memory)
            # A call that fails half way must not have changed its inputs.
            or any(np.may_share_memory(own, array) for array in self._inputs)
        ):
            return memory
        target.mark()
        return as_bytes(in_memory_order(own))

    def finish(self, response: Any, data: Mapping[str, Data]) -> Result:
        """`data` has the bytes of the outputs that do not hold their own."""
        self.check(response)
        result = Result({}, {}, response.timing)
        for field, value in response.ListFields():
            name, target = field.name, self.targets.get(field.name)
            if name in _SHARDS:
                result.arrays[name] = _decode_shard(name, value)
            elif name in ("timing", "applied"):
                continue
            elif value.handle:
                result.handles[name] = to_handle(value, self._places.delete)
            elif target is not None:
                if value.HasField("region"):
                    target.mark()
                else:
                    target.write(decode(value, data.get(name, value.data)))
                result.arrays[name] = target.given
            elif not value.HasField("region"):
                own = data.get(name, value.data)
                if not isinstance(own, memoryview) or own.readonly:
                    own = memoryview(bytearray(own))
                result.arrays[name] = decode(value, own)
        return result
