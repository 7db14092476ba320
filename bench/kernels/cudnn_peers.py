"""cuDNN's time for a layer, through the library that PyTorch has loaded.

`persistent` and `graph` give None where cuDNN has nothing for the layer.
"""

import contextlib
import ctypes
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from cudnn_values import ATTRIBUTES, DESCRIPTORS, HEUR_MODE_A, NORM_FWD_TRAINING, NORM_MODES, TYPES
from layer import Layer, time_gpu

# Values from cudnn_graph.h and cudnn_ops.h.
DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}
NHWC, PERSISTENT, WITH_ACTIVATION, RELU = 1, 2, 1, 1


class UnsupportedError(Exception):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    torch.backends.cudnn.version()
    return ctypes.CDLL("libcudnn.so.9")


def _call(name: str, *arguments: Any) -> None:
    converted = [ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else a for a in arguments]
    if status := getattr(_library(), "cudnn" + name)(*converted):
        raise UnsupportedError(f"cudnn{name} returned {status}")


def _create(name: str, *arguments: Any) -> ctypes.c_void_p:
    made = ctypes.c_void_p()
    _call(name, *arguments, ctypes.byref(made))
    return made


@functools.cache
def _handle() -> ctypes.c_void_p:
    handle = _create("Create")
    _call("SetStream", handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    return handle


def _scratch(name: str, *arguments: Any) -> tuple[torch.Tensor, ctypes.c_size_t]:
    size = ctypes.c_size_t(_create(f"GetBatchNormalization{name}Size", *arguments).value or 0)
    return torch.empty(size.value + 16, dtype=torch.uint8, device="cuda"), size


def persistent(layer: Layer, backward: bool) -> float | None:
    """The persistent batch norm with fused ReLU. It has no bfloat16, so float16 stands in."""
    if layer.kind != "batch" or not layer.channels_last or layer.dtype == torch.float32:
        return None
    if layer.variant:
        return None
    layer = dataclasses.replace(layer, dtype=torch.float16)
    samples, channels, *spatial = layer.shape
    data, small = _create("CreateTensorDescriptor"), _create("CreateTensorDescriptor")
    _call("SetTensor4dDescriptor", data, NHWC, 2, samples, channels, math.prod(spatial), 1)
    _call("DeriveBNTensorDescriptor", small, data, PERSISTENT)
    relu = _create("CreateActivationDescriptor") if layer.activation == "relu" else None
    if relu:
        _call("SetActivationDescriptor", relu, RELU, 1, ctypes.c_double(0))
    head = (_handle(), PERSISTENT, WITH_ACTIVATION if relu else 0)
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    epsilon = ctypes.c_double(1e-5)
    scale, bias, *other = (torch.ones(channels, device="cuda") for _ in range(6))
    running, saved = other[:2], other[2:]

    def run_forward(x: torch.Tensor, y: torch.Tensor) -> None:
        tensors = (data, x, None, None, data, y, small, scale, bias)
        update = (ctypes.c_double(0.1), *running, epsilon, *saved, relu)
        rest = (*forward_space, *reserve)
        _call("BatchNormalizationForwardTrainingEx", *head, one, zero, *tensors, *update, *rest)

    def run_backward(x: torch.Tensor, y: torch.Tensor, dy: torch.Tensor, dx: torch.Tensor) -> None:
        tensors = (data, x, data, y, data, dy, None, None, data, dx, small, scale, bias, *running)
        rest = (epsilon, *saved, relu, *backward_space, *reserve)
        _call("BatchNormalizationBackwardEx", *head, one, zero, one, zero, *tensors, *rest)

    try:
        forward_space = _scratch("ForwardTrainingExWorkspace", *head, data, None, data, small, relu)
        described = (data, data, data, None, data, small, relu)
        backward_space = _scratch("BackwardExWorkspace", *head, *described)
        reserve = _scratch("TrainingExReserveSpace", *head, relu, data)
        sets = [[layer.random("cuda") for _ in range(4)] for _ in range(layer.sets(backward))]
        forwards = [functools.partial(run_forward, *tensors[:2]) for tensors in sets]
        forwards[0]()
        return time_gpu(
            [functools.partial(run_backward, *t) for t in sets] if backward else forwards
        )
    except UnsupportedError:
        return None


def _describe(kind: str, **attributes: tuple[str, Sequence[Any]]) -> ctypes.c_void_p:
    descriptor = _create("BackendCreateDescriptor", DESCRIPTORS[kind])
    for name, (type_name, values) in attributes.items():
        code, element = TYPES[type_name]
        array = (element * len(values))(*values)
        count = ctypes.c_int64(len(values))
        _call("BackendSetAttribute", descriptor, ATTRIBUTES[name], code, count, array)
    _call("BackendFinalize", descriptor)
    return descriptor


def _get(descriptor: ctypes.c_void_p, name: str, type_name: str, into: Any) -> int:
    count = ctypes.c_int64()
    wanted = (ATTRIBUTES[name], TYPES[type_name][0], ctypes.c_int64(len(into)))
    _call("BackendGetAttribute", descriptor, *wanted, ctypes.byref(count), into)
    return count.value


def _operands(layer: Layer, backward: bool) -> dict[str, torch.Tensor]:
    """One set of a norm operation's tensors, by attribute."""
    # The engines want at least four axes.
    shape = layer.shape
    if layer.reduces_last_axis:
        shape = (math.prod(shape[:-1]), shape[-1])
    layer = dataclasses.replace(layer, shape=shape + (1,) * (4 - len(shape)), variant="over_c")
    samples, channels, *spatial = layer.shape
    ones = [1] * len(spatial)
    kept = {"batch": (1, channels), "instance": (samples, channels)}.get(layer.kind, (samples, 1))
    large = ["XDESC", "DYDESC", "DXDESC"] if backward else ["XDESC", "YDESC"]
    parameters = ["SCALE", "DSCALE", "DBIAS"] if backward else ["SCALE", "BIAS"]
    statistics = ["INV_VARIANCE", "MEAN"]
    if layer.kind == "rms":
        parameters, statistics = parameters[:-1], statistics[:-1]
    tensors = {name: layer.random("cuda") for name in large}
    for names, shape in ((parameters, (1, channels, *ones)), (statistics, (*kept, *ones))):
        small = dataclasses.replace(layer, shape=shape, dtype=torch.float32)
        tensors |= {f"{name}_DESC": small.random("cuda") for name in names}
    if not backward:
        tensors["EPSILON_DESC"] = torch.full([1] * len(layer.shape), 1e-5)
    return tensors


@functools.cache
def _graph_plans(layer: Layer, backward: bool) -> list[ctypes.c_void_p]:
    """The plans of the engines that the heuristics offer. Some take seconds to compile."""
    prefix = "OPERATION_NORM_BWD_" if backward else "OPERATION_NORM_FWD_"
    attributes: dict[str, tuple[str, Sequence[Any]]] = {}
    attributes[prefix + "MODE"] = ("NORM_MODE", [NORM_MODES[layer.kind]])
    if not backward:
        attributes[prefix + "PHASE"] = ("NORM_FWD_PHASE", [NORM_FWD_TRAINING])
    handle = ("HANDLE", [_handle()])
    try:
        for uid, (name, tensor) in enumerate(_operands(layer, backward).items()):
            described = _describe(
                "TENSOR",
                TENSOR_UNIQUE_ID=("INT64", [uid]),
                TENSOR_DATA_TYPE=("DATA_TYPE", [DATA_TYPES[tensor.dtype]]),
                TENSOR_DIMENSIONS=("INT64", tensor.shape),
                TENSOR_STRIDES=("INT64", tensor.stride()),
                TENSOR_BYTE_ALIGNMENT=("INT64", [16]),
                TENSOR_IS_BY_VALUE=("BOOLEAN", [not tensor.is_cuda]),
            )
            attributes[prefix + name] = ("BACKEND_DESCRIPTOR", [described])
        kind = "OPERATION_NORM_BACKWARD" if backward else "OPERATION_NORM_FORWARD"
        operation = ("BACKEND_DESCRIPTOR", [_describe(kind, **attributes)])
        whole = _describe(
            "OPERATIONGRAPH", OPERATIONGRAPH_HANDLE=handle, OPERATIONGRAPH_OPS=operation
        )
        heuristics = _describe(
            "ENGINEHEUR",
            ENGINEHEUR_MODE=("HEUR_MODE", [HEUR_MODE_A]),
            ENGINEHEUR_OPERATION_GRAPH=("BACKEND_DESCRIPTOR", [whole]),
        )
        empty = [_create("BackendCreateDescriptor", DESCRIPTORS["ENGINECFG"]) for _ in range(3)]
        configs = (ctypes.c_void_p * len(empty))(*empty)
        found = _get(heuristics, "ENGINEHEUR_RESULTS", "BACKEND_DESCRIPTOR", configs)
    except UnsupportedError:
        return []
    plans = []
    for config in empty[:found]:
        with contextlib.suppress(UnsupportedError):
            plans.append(
                _describe(
                    "EXECUTION_PLAN",
                    EXECUTION_PLAN_HANDLE=handle,
                    EXECUTION_PLAN_ENGINE_CONFIG=("BACKEND_DESCRIPTOR", [config]),
                )
            )
    return plans


def warm_up(layer: Layer, backward: bool) -> list[ctypes.c_void_p]:
    """Gives the graph API's plans for the layer."""
    return [] if layer.kind not in NORM_MODES or layer.variant else _graph_plans(layer, backward)


def graph(layer: Layer, backward: bool) -> float | None:
    """The fastest engine that the graph API's heuristics offer, for the norm alone.

    It runs without the activation and the running statistics, which favours cuDNN.
    """
    if not (plans := warm_up(layer, backward)):
        return None
    sets = [_operands(layer, backward) for _ in range(layer.sets(backward))]
    times = [_time_plan(plan, sets) for plan in plans]
    return min((time for time in times if time is not None), default=None)


def _time_plan(plan: ctypes.c_void_p, sets: list[dict[str, torch.Tensor]]) -> float | None:
    try:
        size = (ctypes.c_int64 * 1)()
        _get(plan, "EXECUTION_PLAN_WORKSPACE_SIZE", "INT64", size)
        workspace = torch.empty(size[0] + 16, dtype=torch.uint8, device="cuda")
        packs = [
            _describe(
                "VARIANT_PACK",
                VARIANT_PACK_UNIQUE_IDS=("INT64", range(len(tensors))),
                VARIANT_PACK_DATA_POINTERS=("VOID_PTR", [t.data_ptr() for t in tensors.values()]),
                VARIANT_PACK_WORKSPACE=("VOID_PTR", [workspace.data_ptr()]),
            )
            for tensors in sets
        ]
        return time_gpu(
            [functools.partial(_call, "BackendExecute", _handle(), plan, p) for p in packs]
        )
    except UnsupportedError:
        return None
