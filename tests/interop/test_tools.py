"""The usual gRPC tools, the examples, and normctl with NumPy's files."""

import json
import os
import re
import time

import grpc
import numpy as np
import pytest
from conftest import BUILD, ROOT, blocks, needs, output_of, start_server


@needs("grpcurl")
def test_reflection_and_health(server):
    grpcurl = ["grpcurl", "-plaintext"]
    assert "normd.v1.NormService" in output_of(*grpcurl, server.address, "list")
    for service in ("", "normd.v1.NormService"):
        request = ["-d", json.dumps({"service": service}), server.address]
        reply = output_of(*grpcurl, *request, "grpc.health.v1.Health/Check")
        assert json.loads(reply) == {"status": "SERVING"}


def test_a_compressed_request_is_refused(server):
    forward = server.channel.unary_unary("/normd.v1.NormService/Forward")
    with pytest.raises(grpc.RpcError) as refusal:
        forward(bytes(100_000), compression=grpc.Compression.Gzip, timeout=30)
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_caller_cannot_flood_or_break_the_log_through_protobuf():
    with start_server("--log-format", "json") as own:
        delete, start = own.channel.unary_unary("/normd.v1.NormService/Delete"), time.monotonic()
        for _ in range(500):
            with pytest.raises(grpc.RpcError, match="not a valid"):
                delete(b"\x0a\x01\xff")
        seconds = time.monotonic() - start
        lines = [json.loads(line) for line in own.log().splitlines()]
    assert 0 < sum("UTF-8" in line.get("text", "") for line in lines) <= 20 * (seconds + 1)


@needs("h2load")
def test_h2load_sends_normctls_request(tmp_path):
    (block,) = (block for block in blocks("docs/load-testing.md", "sh") if "h2load" in block)
    with start_server() as own:
        path = {"PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}"}
        output_of(
            "bash",
            "-ec",
            block.replace("127.0.0.1:50051", own.address),
            cwd=tmp_path,
            env=os.environ | path,
        )
        page = output_of("curl", "-fsS", "--noproxy", "*", f"http://{own.metrics}/metrics")
    assert 'normd_requests_total{code="OK",kind="group",method="Forward"} 10000\n' in page


@needs("k6")
def test_k6_checks_every_reply(tmp_path):
    (block,) = (block for block in blocks("docs/load-testing.md", "sh") if "k6" in block)
    command = f"{block.strip()} --duration 1s"
    with start_server() as own:
        options = {"env": os.environ | {"NORMD_SERVER": own.address}}
        printed = output_of("bash", "-ec", command, cwd=ROOT, **options)
        assert int(re.search(r"iterations\.+: (\d+)", printed)[1]) >= 8
        # A script that expects other numbers must fail.
        script = "client/examples/k6/load.js"
        (tmp_path / script).parent.mkdir(parents=True)
        (tmp_path / script).write_text(
            (ROOT / script).read_text().replace("epsilon: EPSILON", "epsilon: 0.01")
        )
        with pytest.raises(AssertionError, match="thresholds on metrics 'checks'"):
            output_of("bash", "-ec", command, cwd=tmp_path, **options)


@pytest.mark.parametrize(
    "language",
    [
        pytest.param(0, marks=needs("go", "protoc-gen-go-grpc"), id="go"),
        pytest.param(1, marks=needs("grpc_tools_ruby_protoc"), id="ruby"),
    ],
)
def test_the_examples(server, tmp_path, language):
    for folder in ("proto", "client"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    page = (ROOT / "client/examples/README.md").read_text()
    script = blocks("client/examples/README.md", "sh")[language]
    script = re.sub(r"^go mod .*$", re.search(r"`(export GO111.*?)`", page)[1], script, flags=re.M)
    printed = output_of("bash", "-ec", f"{script.rstrip()} {server.address}", cwd=tmp_path)
    assert printed == "8388608 bytes, ending in -1.3416 -0.4472 0.4472 1.3416\n"


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<f2", "u1", "i1", ">i4"])
def test_normctl_reads_and_writes_numpy_files(server, tmp_path, dtype, order, version):
    x = np.asarray(np.random.default_rng(0).uniform(0, 100, (2, 3, 5)), dtype, order)
    source, target = tmp_path / "x.npy", tmp_path / "y.npy"
    with source.open("wb") as file:
        np.lib.format.write_array(file, x, version)
    flags = ["--kind", "instance", "--server", server.address, "-o", target, "--json"]
    summary = json.loads(output_of(BUILD / "bin/normctl", "forward", source, *flags))
    x = x.astype(float)
    expected = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(np.load(target), expected, atol=1e-3 if dtype == "<f2" else 1e-5)
    np.testing.assert_allclose(summary["saved_mean"]["values"], x.mean(2).ravel(), rtol=1e-6)
