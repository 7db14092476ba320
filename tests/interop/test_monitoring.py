"""The alert rules, the dashboard and the manual's queries, with a real Prometheus."""

import json
import math
import re
import urllib.error
import urllib.parse
import urllib.request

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

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())


@needs("promtool")
def test_the_rules():
    assert "SUCCESS" in output_of(
        "promtool", "check", "config", ROOT / "deploy/prometheus/prometheus.yml"
    )
    assert "SUCCESS" in output_of("promtool", "test", "rules", ROOT / "tests/deploy/rules_test.yml")


def has_data(address, query):
    url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            result = json.load(response)["data"]["result"]
    except urllib.error.URLError:  # It is still starting.
        return False
    return bool(result) and all(math.isfinite(float(series["value"][1])) for series in result)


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
        assert [query for query in queries if not has_data(address, query)] == []
