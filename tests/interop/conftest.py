"""Real server processes, called from Python with nothing but the proto files' descriptors."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import grpc
import pytest
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("NORMD_BUILD_DIR", ROOT / "build"))
DTYPES = [None, torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8]

POOL = descriptor_pool.DescriptorPool()
DESCRIPTORS = descriptor_pb2.FileDescriptorSet.FromString(
    (BUILD / "proto/normd.binpb").read_bytes()
)
for file in DESCRIPTORS.file:
    POOL.Add(file)


def encode(tensor):
    """Sends a torch tensor with its own shape and strides."""
    span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided([span if tensor.numel() else 0], [1])
    return {
        "dtype": DTYPES.index(tensor.dtype),
        "shape": tensor.shape,
        "strides": tensor.stride(),
        "data": flat.view(torch.uint8).numpy().tobytes(),
    }


def decode(tensor):
    dtype = DTYPES[tensor.dtype]
    if not tensor.data:
        return torch.empty(list(tensor.shape), dtype=dtype)
    flat = torch.frombuffer(bytearray(tensor.data), dtype=dtype)
    shape = list(tensor.shape)
    return flat.as_strided(shape, list(tensor.strides)) if tensor.strides else flat.view(shape)


class Server:
    def __init__(self, address, metrics):
        self.address = address
        self.metrics = metrics
        self.channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])

    def call(self, method, **fields):
        """Returns the response's fields by name, tensors as torch's."""
        request, response = (
            message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"normd.v1.{method}{part}"))
            for part in ("Request", "Response")
        )
        fields = {k: encode(v) if torch.is_tensor(v) else v for k, v in fields.items()}
        stub = self.channel.unary_unary(f"/normd.v1.NormService/{method}")
        reply = response.FromString(stub(request(**fields).SerializeToString(), timeout=60))
        return {
            field.name: decode(value) if field.message_type.name == "Tensor" else value
            for field, value in reply.ListFields()
        }


@contextlib.contextmanager
def start_server():
    device = "cuda:0" if os.environ.get("NORMD_REQUIRE_GPU") == "1" else "auto"
    flags = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0", "--device", device]
    process = subprocess.Popen([BUILD / "bin/normd", *flags], stderr=subprocess.PIPE, text=True)
    try:
        log = ""
        while "listening on" not in log:
            line = process.stderr.readline()
            assert line, log
            log += line
        yield Server(re.search(r"listening on (\S+)", log)[1], re.search(r"http://([^/]+)", log)[1])
    finally:
        process.terminate()
        process.communicate(timeout=30)
    assert process.returncode == 0


@pytest.fixture(scope="session")
def server():
    with start_server() as started:
        yield started


@pytest.fixture(scope="session")
def second_server():
    with start_server() as started:
        yield started


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
