"""Each way to make a call. All give arrays by name, or raise an error with the cause."""

import asyncio
import contextlib
import ctypes
import subprocess
from unittest import mock

import normd
import numpy as np
import safetensors.torch
import torch
import tritonclient.grpc as triton
from conftest import BUILD
from normd import _calls, _dlpack, _exchange, _wire
from random_calls import ACTIVATIONS, RUNNING, SHARDS, TABLE
from tritonclient.utils import InferenceServerException


class Unfit(Exception):
    """The path's protocol has no such call."""


def unary(call, server, _folder):
    with normd.Client(server.address, connections=0) as client:
        return call.run(client).arrays


def by_size(call, server, _folder):
    with normd.Client(server.address) as client:
        return call.run(client).arrays


def chunks(call, server, folder):
    no_templates = mock.patch.object(normd._templates.Templates, "fill", return_value=None)
    with no_templates, mock.patch.object(_exchange, "_is_large", return_value=True):
        return by_size(call, server, folder)


def stream(call, server, _folder):
    if not call.outputs or call.inputs["x"].nbytes > 1 << 20:
        raise Unfit
    with normd.Client(server.address) as client, client.stream() as opened:
        return call.run(opened).result().arrays


def async_client(call, server, _folder):
    async def run():
        async with normd.AsyncClient(server.address) as client:
            return await call.run(client)

    return asyncio.run(run()).arrays


def tensors_of(call):
    return {name: one for name, one in call.inputs.items() if name not in (*SHARDS, "lengths")}


def handles(call, server, _folder):
    with normd.Client(server.address) as client, contextlib.ExitStack() as stack:
        held = {
            name: stack.enter_context(
                client.upload(one, quant_scale=call.quant_scale * (name == "x"))
            )
            for name, one in tensors_of(call).items()
        }
        plain = type(call)(call.method, call.norm, call.inputs | held, call.outputs)
        result = plain.run(client, keep=call.outputs)
        kept = {name: stack.enter_context(one) for name, one in result.handles.items()}
        return result.arrays | {name: client.download(one) for name, one in kept.items()}


def main_output(call):
    """An array for y or dx."""
    x = call.inputs["x"]
    return (
        {call.outputs[0]: np.empty(x.shape, call.norm.output_dtype or x.dtype)}
        if call.outputs
        else {}
    )


def shared_memory(call, server, _folder):
    out, tensors = main_output(call), tensors_of(call)
    size = sum(one.nbytes + 64 for one in (*tensors.values(), *out.values()))
    with normd.Client(server.address) as client, client.shared_memory(size) as memory:
        for arrays in (tensors, out):
            for name, one in arrays.items():
                arrays[name] = memory.array(one.shape, one.dtype)
                arrays[name][...] = one
        return call.run(client, call.inputs | tensors, out=out).arrays


def local(call, _server, _folder):
    return call.run(normd.Local()).arrays


def fields_of(norm):
    fields = {name: value for name, value in vars(norm).items() if value is not None}
    return {
        name: ",".join(map(str, one)) if name == "axes" else str(one)
        for name, one in fields.items()
    }


def kserve(call, server, _folder):
    if not call.outputs or call.inputs.keys() & SHARDS:
        raise Unfit
    types = {
        "float32": "FP32",
        "float16": "FP16",
        "bfloat16": "BF16",
        "float64": "FP64",
        "int8": "INT8",
        "int64": "INT64",
    }
    parameters = fields_of(call.norm)
    model = parameters.pop("kind") + "_norm" + "_backward" * (call.method == "Backward")
    inputs = [
        triton.InferInput(name, one.shape, types[one.dtype.name])
        for name, one in call.inputs.items()
    ]
    for given, array in zip(inputs, call.inputs.values(), strict=True):
        given._raw_content = array.tobytes()
    inputs[0]._input.parameters["quant_scale"].string_param = str(call.quant_scale)
    wanted = [triton.InferRequestedOutput(name) for name in call.outputs]
    with triton.InferenceServerClient(server.address) as client:
        try:
            reply = client.infer(
                model, inputs, outputs=wanted, parameters=parameters
            ).get_response()
        except InferenceServerException as error:
            raise ValueError(error.message()) from None
    names = {theirs: ours for ours, theirs in types.items()}
    return {
        one.name: np.frombuffer(data, names[one.datatype]).reshape(one.shape)
        for one, data in zip(reply.outputs, reply.raw_output_contents, strict=True)
    }


def run_program(*command, **options):
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, timeout=60, **options
    )
    if done.returncode != 0:
        raise ValueError(done.stderr.decode())
    return done.stdout


def cpp_client(call, server, _folder):
    class Encoder:
        def _result(self, method, norm, **arguments):
            return _calls.Call(method, norm, arguments, _calls.Places(lambda _: None, print))

    encoded = call.run(Encoder())
    reply = run_program(
        BUILD / "bin/client_relay", server.address, call.method, input=b"".join(encoded.pieces())
    )
    return encoded.finish(*_wire.parse(f"{call.method}Response", reply)).arrays


def to_torch(array):
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def normctl(call, server, folder):
    commands = {"ComputeMoments": "moments", "ComputeGradientSums": "gradient-sums"}
    arrays = {name: to_torch(one) for name, one in call.inputs.items() if name not in SHARDS}
    safetensors.torch.save_file(arrays, folder / "in.safetensors")
    flags = ["--server", server.address, "-o", "out.safetensors", "--quant-scale", call.quant_scale]
    for name, value in fields_of(call.norm).items():
        flags.append(f"--{name.removeprefix('activation_').replace('_', '-')}={value}")
    for name in call.outputs[1:]:
        flags += [f"--out-{name.replace('_', '-')}", "out.safetensors"]
    for name in call.inputs.keys() & SHARDS:
        for rank, shard in enumerate(call.inputs[name]):
            np.save(folder / f"{name}{rank}.npy", shard)
            flags += [f"--{name.replace('_', '-')}", f"{name}{rank}.npy"]
    command = commands.get(call.method, call.method.lower())
    run_program(BUILD / "bin/normctl", command, "in.safetensors", *flags, cwd=folder)
    return {
        command.replace("-", "_") if name == "shard" else name: normd._arrays.on_host(
            one, name
        ).copy()
        for name, one in safetensors.torch.load_file(folder / "out.safetensors").items()
    }


class Descriptor(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_size_t),
        *((name, ctypes.c_double) for name in ("epsilon", "momentum", "alpha")),
        *(
            (name, ctypes.c_int)
            for name in ("method", "kind", "layout", "mode", "activation", "biased")
        ),
        ("groups", ctypes.c_int64),
        ("axes", ctypes.POINTER(ctypes.c_int64)),
        ("num_axes", ctypes.c_size_t),
        *((name, ctypes.c_double) for name in ("x_quant_scale", "y_quant_scale")),
        *((name, ctypes.c_int) for name in ("shared_gpu", "cpu_threads")),
        ("scale_offset", ctypes.c_double),
    ]


class NamedTensor(ctypes.Structure):
    _fields_ = [("operand", ctypes.c_int), ("tensor", ctypes.POINTER(_dlpack._Tensor))]


METHODS = ["Forward", "Backward", "ComputeMoments", "ComputeGradientSums"]


def int64s(values):
    return (ctypes.c_int64 * len(values))(*values)


def descriptor_of(call):
    norm = call.norm
    return Descriptor(
        ctypes.sizeof(Descriptor),
        1e-5 if norm.epsilon is None else norm.epsilon,
        0.1 if norm.momentum is None else norm.momentum,
        norm.activation_alpha or 0.01,
        METHODS.index(call.method),
        ["batch", "batch_per_activation", "group", "instance", "layer", "rms"].index(norm.kind),
        norm.layout == "channels_last",
        [None, "training", "inference"].index(norm.mode),
        ACTIVATIONS.index(norm.activation),
        bool(norm.biased_running_variance),
        norm.groups or 0,
        int64s(norm.axes or ()),
        len(norm.axes or ()),
        call.quant_scale,
        norm.output_quant_scale or 0,
        scale_offset=norm.scale_offset or 0,
    )


def named_tensor(name, array):
    # The C library knows an output that has an input's name by that input's number.
    number = min(one.number for one in TABLE if one.name == name)
    code = 4 if array.dtype.name == "bfloat16" else 0 if array.dtype.kind == "i" else 2
    tensor = _dlpack._Tensor(
        array.ctypes.data, 1, 0, array.ndim, code, 8 * array.itemsize, 1, int64s(array.shape)
    )
    return NamedTensor(number, ctypes.pointer(tensor))


def c_library(call, server, folder):
    library, pointer = ctypes.CDLL(BUILD / "lib/libnormd.so"), ctypes.c_void_p
    library.normd_last_error.restype = ctypes.c_char_p
    library.normd_plan_workspace_bytes.restype = ctypes.c_size_t
    inputs = {name: one.copy() for name, one in call.inputs.items()}
    for name in inputs.keys() & SHARDS:
        inputs[name] = total = np.zeros_like(call.inputs[name][0])
        for shard in call.inputs[name]:
            addresses = pointer(shard.ctypes.data), pointer(total.ctypes.data)
            library.normd_merge_shard(
                2 + SHARDS.index(name), *addresses, ctypes.c_size_t(len(total))
            )
    # A C caller works the outputs' shapes out for itself.
    try:
        outputs = {
            name: np.zeros(one.shape, one.dtype)
            for name, one in local(call, server, folder).items()
        }
    except ValueError:
        channels = call.inputs["x"].shape[-1 if call.norm.layout else 1]
        samples = 1 if call.norm.kind == "batch" else len(call.inputs["x"])
        rows = samples * (call.norm.groups or channels)
        outputs = main_output(call) or {"moments": np.zeros((rows, 3))}
    outputs |= {name: inputs.pop(name) for name in RUNNING if name in outputs}
    listed = [
        *inputs.items(),
        *(("shard" if name in SHARDS else name, one) for name, one in outputs.items()),
    ]
    named = [named_tensor(*one) for one in listed]
    tensors, plan = ((NamedTensor * len(named))(*named), ctypes.c_size_t(len(named))), pointer()
    status = library.normd_plan_create(
        ctypes.byref(descriptor_of(call)), *tensors, ctypes.byref(plan)
    )
    workspace = np.empty(library.normd_plan_workspace_bytes(plan) + 16, np.uint8)
    room = pointer(workspace.ctypes.data), ctypes.c_size_t(workspace.size)
    status = status or library.normd_plan_run(plan, *tensors, *room, None)
    library.normd_plan_destroy(plan)
    if status:
        raise ValueError(library.normd_last_error().decode())
    return outputs


ALL = [
    by_size,
    chunks,
    stream,
    async_client,
    handles,
    shared_memory,
    kserve,
    cpp_client,
    normctl,
    c_library,
    local,
]
