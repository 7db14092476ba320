"""The alert rules, the dashboard and the manual's queries, with a real Prometheus."""

import json
import math
import re
import time
import urllib.error
import urllib.parse
import urllib.request

import misbehaving
import normd
import pytest
import yaml
from conftest import (
    BUILD,
    REQUIRE_GPU,
    ROOT,
    blocks,
    eventually,
    free_port,
    needs,
    output_of,
    running,
)
from test_sharing import metric

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())


@needs("promtool")
def test_the_rules():
    assert "SUCCESS" in output_of(
        "promtool", "check", "config", ROOT / "deploy/prometheus/prometheus.yml"
    )
    assert "SUCCESS" in output_of("promtool", "test", "rules", ROOT / "tests/deploy/rules_test.yml")


def query(address, text):
    url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            return [float(series["value"][1]) for series in json.load(response)["data"]["result"]]
    except urllib.error.URLError:  # It is still starting.
        return []


def has_data(address, text):
    values = query(address, text)
    return bool(values) and all(map(math.isfinite, values))


@pytest.mark.parametrize(
    ("line", "status", "has_body"),
    [
        ("GET http://normd.test/metrics?a=b", 200, True),
        ("GET http://normd.test", 404, True),
        ("HEAD /metrics", 200, False),
        ("HEAD /other", 404, False),
        ("POST /metrics", 405, True),
    ],
)
def test_the_metrics_port_follows_http(server, line, status, has_body):
    with misbehaving.connect(server.metrics) as connection:
        connection.sendall(f"{line} HTTP/1.1\r\nHost: normd.test\r\n\r\n".encode())
        head, _, body = connection.makefile("rb").read().decode().partition("\r\n\r\n")
    assert (int(head.split()[1]), bool(body)) == (status, has_body)
    assert "\r\nAllow: GET, HEAD" in head


def test_the_version_and_the_start_time_are_shown(server):
    assert metric(server, f'normd_build_info{{version="{normd.__version__}"}}') == 1
    assert 0 <= time.time() - metric(server, "process_start_time_seconds") < 2 * 3600


@needs("prometheus")
def test_every_query_has_data_under_load(server, tmp_path):
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    queries = [q.replace("$instance", ".*").replace("$__rate_interval", "1m") for q in queries]
    # Only NVML gives these.
    queries = [q for q in queries if REQUIRE_GPU or "normd_gpu_" not in q] + blocks(
        "docs/guides/team.md", "promql"
    )
    adapter = yaml.safe_load((ROOT / "deploy/helm/prometheus-adapter.yaml").read_text())["rules"][
        "custom"
    ][0]["metricsQuery"]
    queries.append(
        re.sub("<<.LabelMatchers>>", 'job="normd"', adapter).replace("<<.GroupBy>>", "instance")
    )

    job = {"job_name": "normd", "static_configs": [{"targets": [server.metrics]}]}
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    load = [
        "--server",
        server.address,
        "--workload",
        ROOT / "bench/service/small.json",
        "--rate",
        100,
        "--seconds",
        100,
    ]
    with (
        running(BUILD / "bin/normctl", "bench", *load),
        running(
            "prometheus",
            f"--config.file={config}",
            f"--storage.tsdb.path={tmp_path}",
            f"--web.listen-address={address}",
        ),
    ):
        eventually(lambda: has_data(address, queries[0]))
        assert [one for one in queries if not has_data(address, one)] == []
