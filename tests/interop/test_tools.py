"""The README's own lines with grpcurl and Prometheus, and normctl with NumPy's files."""

import json
import re
import shlex
import shutil
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import grpc
import numpy as np
import pytest
import torch
from conftest import BUILD, ROOT


def needs(tool):
    return pytest.mark.skipif(shutil.which(tool) is None, reason=f"{tool} is not installed")


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


@needs("grpcurl")
def test_the_readme_grpcurl_line(server):
    line = re.search(r"^grpcurl .*?/Forward$", (ROOT / "README.md").read_text(), re.M | re.S)[0]
    command = shlex.split(line.replace("\\\n", "").replace("127.0.0.1:50051", server.address))
    reply = json.loads(output_of(*command))
    assert reply.get("savedMean", reply.get("saved_mean"))["values"] == [2.5, 25]
    assert reply["y"]["values"] == pytest.approx([-1.3416, -0.4472, 0.4472, 1.3416] * 2, abs=1e-4)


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


@needs("prometheus")
def test_prometheus_answers_the_readme_query(server, tmp_path):
    query = re.search(r"^histogram_quantile.*$", (ROOT / "README.md").read_text(), re.M)[0]
    job = {"job_name": "normd", "static_configs": [{"targets": [server.metrics]}]}
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    log = tmp_path / "log"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}"]
    with log.open("w") as file:
        command = ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"]
        prometheus = subprocess.Popen(command, stderr=file)
    try:
        p99 = float("nan")
        for _ in range(120):
            time.sleep(0.5)
            server.call("Forward", norm={"kind": "NORM_KIND_LAYER"}, x=torch.randn(4, 8))
            if listening := re.search(r"Listening on\" address=(\S+)", log.read_text()):
                p99 = ask(listening[1], query)
            if p99 > 0:
                break
        assert 1e-5 < p99 < 10, log.read_text()
    finally:
        prometheus.terminate()
        prometheus.wait(30)


def ask(address, query):
    url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            result = json.load(response)["data"]["result"]
    except urllib.error.HTTPError:  # It is still starting.
        return float("nan")
    return float(result[0]["value"][1]) if result else float("nan")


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
