"""The Open Inference Protocol, with Triton's own clients."""

import base64
import json
import os
import re
import sys

import numpy as np
import pytest
import torch
from conftest import blocks, needs, output_of, start_server
from normd.torch._remote.ipc import Buffer
from torch.nn import functional

triton = pytest.importorskip("tritonclient.grpc")
shared_memory = pytest.importorskip("tritonclient.utils.shared_memory")

X = np.random.default_rng(0).normal(3, 2, (2, 8, 5)).astype(np.float32)
SCALE = np.linspace(1, 2, 8, dtype=np.float32)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as opened:
        yield opened


def tensor(name, array):
    made = triton.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array)


def group_norm(x, eps=1e-5):
    return functional.group_norm(x, 2, torch.from_numpy(SCALE), eps=eps)


def test_every_model_works_as_its_metadata_says(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "system_shared_memory" in client.get_server_metadata().extensions
    assert not client.is_model_ready("resnet")
    names = [model.name for model in client.get_model_repository_index().models]
    assert len(names) == 48
    for name in (name for name in names if "bf16" not in name):
        metadata, config = client.get_model_metadata(name), client.get_model_config(name).config
        x = X.astype(triton.triton_to_np_dtype(metadata.inputs[0].datatype))
        inputs = [tensor(one.name, x) for one in config.input if not one.optional]
        outputs = [triton.InferRequestedOutput(one.name) for one in metadata.outputs]
        result = client.infer(
            name, inputs, outputs=outputs, parameters={"groups": 2} if "group" in name else None
        )
        assert {(o.name, o.datatype) for o in result.get_response().outputs} == {
            (o.name, o.datatype) for o in metadata.outputs
        }
    assert client.get_inference_statistics("rms_norm_fp64").model_stats[0].inference_count == 1


@pytest.mark.parametrize("epsilon", [0.25, "0.25"])
def test_both_passes_match_pytorch(client, epsilon):
    parameters = {"groups": 2, "epsilon": epsilon, "activation": "silu"}
    parameters |= {"content_type": "np"}
    x = torch.tensor(X, requires_grad=True)
    y = functional.silu(group_norm(x, 0.25))
    inputs = [tensor("scale", SCALE), tensor("x", X)]
    result = client.infer("group_norm", inputs, parameters=parameters, request_id="7")
    assert result.get_response().id == "7"
    np.testing.assert_allclose(result.as_numpy("y"), y.detach(), atol=1e-5)
    result = client.infer("group_norm_backward", [*inputs, tensor("dy", X)], parameters=parameters)
    np.testing.assert_allclose(result.as_numpy("dx"), torch.autograd.grad(y, x, x)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("model", "name", "parameters", "text"),
    [
        ("resnet", "x", {}, "no model"),
        ("layer_norm", "input", {}, 'no input "input"'),
        ("layer_norm", "x", {"eps": 1}, 'no parameter "eps"'),
        ("layer_norm", "x", {"activation": "mish"}, "Activation"),
        ("layer_norm", "x", {"axes": "1,x"}, "parameter axes"),
        ("group_norm", "x", {"groups": 3}, "groups is 3"),
    ],
)
def test_errors_name_their_cause(client, model, name, parameters, text):
    with pytest.raises(triton.InferenceServerException, match=text):
        client.infer(model, [tensor(name, X)], parameters=parameters)


def test_system_shared_memory(client):
    key = f"/normd-triton-{os.getpid()}"
    region = shared_memory.create_shared_memory_region("io", key, 2 * X.nbytes)
    try:
        shared_memory.set_shared_memory_region(region, [X])
        client.register_system_shared_memory("io", key, 2 * X.nbytes)
        assert client.get_system_shared_memory_status().regions["io"].byte_size == 2 * X.nbytes
        inputs = [
            triton.InferInput("x", X.shape, "FP32").set_shared_memory("io", X.nbytes),
            tensor("scale", SCALE),
        ]
        outputs = [triton.InferRequestedOutput(name) for name in ("y", "saved_mean")]
        outputs[0].set_shared_memory("io", X.nbytes - 4, X.nbytes)
        with pytest.raises(triton.InferenceServerException, match="y takes 320 bytes"):
            client.infer("group_norm", inputs, outputs=outputs, parameters={"groups": 2})
        outputs[0].set_shared_memory("io", X.nbytes, X.nbytes)
        result = client.infer("group_norm", inputs, outputs=outputs, parameters={"groups": 2})
        np.testing.assert_allclose(
            result.as_numpy("saved_mean"), X.reshape(2, 2, -1).mean(2), rtol=1e-6
        )
        y = shared_memory.get_contents_as_numpy(region, np.float32, X.shape, X.nbytes).copy()
        np.testing.assert_allclose(y, group_norm(torch.tensor(X)), atol=1e-5)
        client.unregister_system_shared_memory()
        assert not client.get_system_shared_memory_status().regions
    finally:
        shared_memory.destroy_shared_memory_region(region)


@pytest.mark.usefixtures("_gpu")
def test_cuda_shared_memory(client):
    buffer = Buffer(torch.device("cuda:0"), 2 << 20)
    x, y = buffer.bytes[: 2 * X.nbytes].view(torch.float32).view(2, *X.shape)
    x.copy_(torch.tensor(X))
    torch.cuda.synchronize()
    handle = base64.b64encode(buffer.ipc_handle)
    with pytest.raises(triton.InferenceServerException, match="a part of the 2097152 bytes"):
        client.register_cuda_shared_memory("gpu", handle, 0, 3 << 20)
    client.register_cuda_shared_memory("gpu", handle, 0, 2 * X.nbytes)
    inputs = [
        triton.InferInput("x", X.shape, "FP32").set_shared_memory("gpu", X.nbytes),
        tensor("scale", SCALE),
    ]
    output = triton.InferRequestedOutput("y")
    output.set_shared_memory("gpu", X.nbytes)
    with pytest.raises(triton.InferenceServerException, match="y overlaps x"):
        client.infer("group_norm", inputs, outputs=[output], parameters={"groups": 2})
    output.set_shared_memory("gpu", X.nbytes, X.nbytes)
    client.infer("group_norm", inputs, outputs=[output], parameters={"groups": 2})
    np.testing.assert_allclose(y.cpu(), group_norm(torch.tensor(X)), atol=1e-5)
    client.unregister_cuda_shared_memory("gpu")


def test_the_manual_runs_as_typed(server):
    (script,) = blocks("docs/inference.md", "python")
    assert (
        output_of(sys.executable, "-c", script.replace("127.0.0.1:50051", server.address))
        == "(2, 8, 16)\n"
    )


@needs("perf_analyzer")
@pytest.mark.parametrize("memory", ["", "--shared-memory system"])
def test_perf_analyzer(tmp_path, memory):
    (script,) = blocks("docs/inference.md", "sh")
    with start_server("--allow-shared-memory", "/dev/shm") as server:
        quick = f"--measurement-interval 500 --stability-percentage 999 {memory}"
        printed = output_of(
            "bash",
            "-ec",
            f"{script.rstrip()} {quick}".replace("127.0.0.1:50051", server.address),
            cwd=tmp_path,
        )
        assert "call failed" not in server.log()
    assert float(re.search(r"Throughput: ([\d.]+) infer/sec", printed)[1]) > 0


@needs("perf_analyzer")
def test_perf_analyzer_sends_only_the_inputs_of_a_file(server, tmp_path):
    inputs = {name: X.ravel().tolist() for name in ("x", "dy")}
    (tmp_path / "inputs.json").write_text(json.dumps({"data": [inputs]}))
    flags = ["-i", "grpc", "-u", server.address, "-m", "batch_norm_backward", "-p", 500, "-s", 999]
    flags += ["--shape", "x:2,8,5", "--shape", "dy:2,8,5"]
    printed = output_of("perf_analyzer", *flags, "--input-data", "inputs.json", cwd=tmp_path)
    assert re.search(r"Successful request count: [1-9]", printed)


def test_many_negative_int8_values_may_come_as_numbers(server):
    from tritonclient.grpc import service_pb2

    x = np.random.default_rng(0).integers(-128, 0, (105, 1000), np.int8)
    request = service_pb2.ModelInferRequest(model_name="layer_norm")
    request.parameters["output_dtype"].string_param = "float32"
    given = request.inputs.add(name="x", datatype="INT8", shape=x.shape)
    given.parameters["quant_scale"].string_param = "0.5"
    given.contents.int_contents.extend(x.ravel().tolist())
    stub = server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    reply = service_pb2.ModelInferResponse.FromString(stub(request.SerializeToString(), timeout=30))
    expected = functional.layer_norm(torch.from_numpy(x * 0.5), [1000])
    y = np.frombuffer(reply.raw_output_contents[0], np.float32).reshape(x.shape)
    np.testing.assert_allclose(y, expected, atol=1e-4)
