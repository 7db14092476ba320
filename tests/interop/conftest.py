"""Real server processes, called from Python with nothing but the proto files' descriptors."""

import contextlib
import gc
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import pytest
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("NORMD_BUILD_DIR", ROOT / "build"))
REQUIRE_GPU = os.environ.get("NORMD_REQUIRE_GPU") == "1"
DTYPES = [None, torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8]

# The native module comes from the build, for this process and those that it starts.
sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.getenv("PYTHONPATH")]))
sys.path += [str(ROOT / "bench/models"), str(ROOT / "bench/service")]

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
            field.name: decode(value) if hasattr(value, "dtype") else value
            for field, value in reply.ListFields()
        }


def needs(*tools):
    missing = [tool for tool in tools if shutil.which(tool) is None]
    return pytest.mark.skipif(bool(missing), reason=f"{missing} is not installed")


def output_of(*command, timeout=300, **options):
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def blocks(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(attempt, seconds=90):
    limit = time.monotonic() + seconds
    while not (result := attempt()):
        assert time.monotonic() < limit
        time.sleep(0.2)
    return result


@contextlib.contextmanager
def running(*command):
    """Gives the process and a function that reads its log."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log)
        try:
            yield process, Path(log.name).read_text
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextlib.contextmanager
def start_server(*flags, program=BUILD / "bin/normd"):
    device = ["--device", "cuda:0" if REQUIRE_GPU else "auto"]
    ports = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    with running(program, *device, *ports, *flags) as (process, log):
        eventually(lambda: re.search(r"listening on .*\n", log()) or process.poll() is not None)
        assert process.poll() is None, log()
        started = Server(
            re.search(r'listening on ([^\s"]+)', log())[1], re.search(r"http://([^/]+)", log())[1]
        )
        started.log, started.process = log, process
        yield started
    assert process.returncode == 0


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Going over what earlier files left could stop a test for longer than a caller may pause."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def _gpu():
    if not torch.cuda.is_available():
        (pytest.fail if REQUIRE_GPU else pytest.skip)("no GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        request.getfixturevalue("_gpu")
        # The tests' tensors are small, and must still reach the kernels.
        monkeypatch.setattr("normd.torch._eager.norms.LEAST_RECORDED_BYTES", 0)
        # PyTorch's side of a comparison must not be the rough one.
        torch.backends.cudnn.allow_tf32 = False
    return request.param


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A folder with a self-signed tls.crt for localhost, its tls.key, and a file of tokens."""
    folder = tmp_path_factory.mktemp("secrets")
    output_of(
        *[
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "1",
            "-subj",
            "/CN=normd",
            "-addext",
            "subjectAltName=DNS:localhost",
        ],
        "-keyout",
        folder / "tls.key",
        "-out",
        folder / "tls.crt",
    )
    shutil.copy(folder / "tls.crt", folder / "ca.crt")
    (folder / "tokens").write_text("tester open-sesame-please\n")
    return folder


@pytest.fixture(scope="session")
def server():
    with start_server("--allow-shared-memory", "/dev/shm/normd-", "--allow-cuda-ipc") as started:
        yield started


@pytest.fixture(scope="session")
def second_server():
    with start_server() as started:
        yield started


@pytest.fixture
def normctl(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, fails=False, **options):
        command = [BUILD / "bin/normctl", *flags, "--server", server.address]
        done = subprocess.run(command, capture_output=True, timeout=60, **options)
        assert done.returncode == int(fails), done.stderr
        return done.stderr.decode()

    return run


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
