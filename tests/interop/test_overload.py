"""Overload with deadlines, and callers that pause."""

import contextlib
import itertools
import json
import queue
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import misbehaving
import normd
import numpy as np
import pausing
import pytest
import yaml
from conftest import BUILD, ROOT, eventually, free_port, needs, running, start_server
from misbehaving import MIB, SERVICE
from proxy import Proxy
from test_monitoring import query
from test_sharing import metric

LIMITS = ["--host-memory", "1GiB", "--max-queued-bytes", "1GiB", "--max-resident-bytes", "512MiB"]


@contextlib.contextmanager
def served(*flags):
    with start_server("--device", "cpu", *flags) as server:
        server.target = misbehaving.Target(server.address, "", "", "", BUILD / "proto/normd.binpb")
        yield server


def counted(server, code):
    return sum(
        metric(server, f'normd_requests_total{{code="{code}",kind="{kind}",method="Forward"}}')
        for kind in ("none", "layer")
    )


def overload(server, seconds):
    """Offers four times the capacity in short requests that take long. Gives the calls."""
    x = {
        "dtype": "DATA_TYPE_FLOAT32",
        "shape": [4096, 4096],
        "strides": [0, 1],
        "data": bytes(16384),
    }
    fields = {"norm": {"kind": "NORM_KIND_LAYER"}, "x": x, "outputs": ["OUTPUT_SAVED_MEAN"]}
    request = server.target.encode("ForwardRequest", **fields)
    forward, times = server.channel.unary_unary(SERVICE + "Forward"), []
    for _ in range(5):
        start = time.monotonic()
        forward(request)
        times.append(time.monotonic() - start)
    alone, calls = max(min(times), 0.005), []
    while len(calls) < 4 * seconds / alone:
        time.sleep(max(start + len(calls) * min(times) / 4 - time.monotonic(), 0))
        calls.append(forward.future(request, timeout=20 * alone))
    return calls


def test_late_calls_are_counted_and_logged_and_then_refused_early():
    with served("--large-streams", 1, "--cpu-threads", 1) as server:
        calls = overload(server, 3)
        codes = Counter(call.code().name for call in calls)
        assert codes["RESOURCE_EXHAUSTED"] > codes["DEADLINE_EXCEEDED"] > 0
        refused = next(call for call in calls if call.code().name == "RESOURCE_EXHAUSTED")
        assert "would miss its deadline" in refused.details()
        assert any(call.code().name == "OK" for call in calls[len(calls) * 3 // 4 :])
        eventually(
            lambda: counted(server, "DEADLINE_EXCEEDED") >= 0.9 * codes["DEADLINE_EXCEEDED"], 5
        )
        assert 'code="DEADLINE_EXCEEDED"' in server.log()
        waited = metric(server, 'normd_stage_duration_seconds_count{stage="queue"}')
        assert waited > counted(server, "OK")


@needs("prometheus")
def test_the_rules_fire_on_that_overload_and_the_autoscalers_metric_rises(tmp_path):
    rules = re.sub(r"for: \d+m", "for: 1s", (ROOT / "deploy/prometheus/rules.yml").read_text())
    (tmp_path / "rules.yml").write_text(rules)
    adapter = yaml.safe_load((ROOT / "deploy/helm/prometheus-adapter.yaml").read_text())
    wait = adapter["rules"]["custom"][0]["metricsQuery"].replace("<<.GroupBy>>", "instance")
    wait, address = wait.replace("<<.LabelMatchers>>", 'job="normd"'), f"127.0.0.1:{free_port()}"
    with served("--large-streams", 1, "--cpu-threads", 1) as server:
        job = {"job_name": "normd", "static_configs": [{"targets": [server.metrics]}]}
        often = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config = {"global": often, "scrape_configs": [job], "rule_files": ["rules.yml"]}
        (tmp_path / "config.yml").write_text(json.dumps(config))
        flags = [f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}"]
        with running("prometheus", *flags, f"--web.listen-address={address}"):
            assert eventually(lambda: query(address, wait)) == [0]

            def both_fire():
                calls = overload(server, 2)
                assert all(call.code() for call in calls)
                names = 'alertname=~"NormdSheddingLoad|NormdFailingCalls",alertstate="firing"'
                return len(query(address, f"ALERTS{{{names}}}")) == 2

            eventually(both_fire)
            assert query(address, wait)[0] > 0.005


@pytest.fixture(scope="module")
def shared():
    with served(*LIMITS) as server:
        yield server


@pytest.mark.parametrize("step", pausing.STEPS)
def test_callers_that_pause_keep_nobody_out(shared, step):
    """The time limit is far under those that would end the paused calls, and is no benchmark."""
    x = np.ones((16384, 1024), np.float32)
    with pausing.STEPS[step](shared.target), normd.Client(shared.address, timeout=15) as client:
        assert client.layer_norm(x[0, :4], 4).max() == 0
        time.sleep(1.5)
        assert client.layer_norm(x, 1024).max() == 0
        client.upload(x).delete()
    eventually(
        lambda: metric(shared, "normd_inflight_bytes") + metric(shared, "normd_streams") == 0, 10
    )


class Chunked:
    """A chunked call of 96 MiB, which takes most of a pool of 256 MiB."""

    def __init__(self, server, channel=None):
        self.target, self.sent, self.messages = server.target, 0, queue.Queue()
        self.messages.put(pausing.chunked_start(server.target, 96 * MIB))
        start = (channel or server.channel).stream_stream(SERVICE + "ChunkedCall")
        self.call = start(iter(self.messages.get, None), timeout=60)

    def send(self, size):
        fields = {"tensor": "x", "offset": self.sent, "data": bytes(size)}
        self.messages.put(self.target.encode("ChunkedCallRequest", **fields))
        self.sent += size

    def finish(self):
        # Encoding the rest as one message could take so long that it would count as a pause.
        while self.sent < 96 * MIB:
            self.send(min(MIB, 96 * MIB - self.sent))
        self.messages.put(None)
        with contextlib.suppress(grpc.RpcError):
            list(self.call)
        return self.call.code().name


def test_a_paused_call_keeps_its_memory_until_another_call_needs_it():
    with served("--host-memory", "256MiB") as server:
        for is_needed in (False, True):
            paused = Chunked(server)
            next(paused.call)
            time.sleep(1.5)
            if is_needed:
                assert Chunked(server).finish() == "OK"
            assert paused.finish() == ("RESOURCE_EXHAUSTED" if is_needed else "OK")
        assert "the caller has paused" in paused.call.details()


@pytest.mark.parametrize("within_a_chunk", [False, True])
def test_a_slow_steady_call_finishes_and_calls_that_fit_pass_those_behind_it(within_a_chunk):
    with served("--host-memory", "256MiB") as server, Proxy([server.address]) as proxy:
        options = [("grpc.max_receive_message_length", -1)]
        steady = Chunked(server, grpc.insecure_channel(proxy.address, options))
        next(steady.call)
        if within_a_chunk:
            proxy.should_cut = lambda _: time.sleep(0.1)
            steady.send(48 * MIB)
            eventually(lambda: proxy.carried[0][0] > MIB)
        waiting = [Chunked(server) for _ in range(8)]
        with normd.Client(server.address, timeout=10) as client, ThreadPoolExecutor() as pool:
            for turn in itertools.count():
                if not within_a_chunk:
                    steady.send(1024)
                if turn == 20:
                    small = pool.submit(client.layer_norm, np.ones((256, 1024), np.float32), 1024)
                if turn >= 30 and small.done():
                    break
                time.sleep(0.1)
        proxy.should_cut = lambda _: False
        assert (small.result().max(), steady.finish()) == (0, "OK")
        for other in waiting:
            other.call.cancel()
            other.messages.put(None)


def test_normctl_names_its_call_as_the_log_does(normctl, server):
    said = normctl("forward", "--sample", "2x4", "--kind", "group", "--groups", "3", fails=True)
    (name,) = re.findall(r"\(request (\S+)\)", said)
    eventually(lambda: f'request_id="{name}"' in server.log(), 5)
