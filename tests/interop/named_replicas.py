"""Run by test_replicas.py where /etc/hosts is its own. The argument is the folder of secrets."""

import contextlib
import hashlib
import sys
import time
from pathlib import Path

import normd
import numpy as np
from conftest import BUILD, free_port, output_of, start_server
from test_sharing import metric

secrets, port = Path(sys.argv[1]), free_port()
name = f"dns:///localhost:{port}"
tls = normd.Tls(ca=secrets / "ca.crt")
ips = sorted(
    (f"127.0.0.{number}" for number in range(2, 6)),
    key=lambda ip: hashlib.sha256(f"job {ip}".encode()).digest(),
)


def publish(listed):
    Path("/etc/hosts").write_text("".join(f"{ip} localhost\n" for ip in listed))


def serve(ip):
    flags = ["--tls-cert", secrets / "tls.crt", "--tls-key", secrets / "tls.key"]
    return start_server(
        "--device", "cpu", "--host-memory", "256MiB", "--listen", f"{ip}:{port}", *flags
    )


def counts(series):
    return [metric(one, series) for one in replicas]


with contextlib.ExitStack() as stack:
    replicas = [stack.enter_context(serve(ip)) for ip in ips]
    publish(reversed(ips[1:]))
    flags = ["--server", name, "--affinity", "job", "--tls-ca", secrets / "ca.crt"]
    load = ["--sample", "1x4x8", "--kind", "instance", "--transport", "handle", "--seconds", 0.2]
    output_of(BUILD / "bin/normctl", "bench", *flags, *load, "--verify")
    assert [count > 0 for count in counts("normd_request_duration_seconds_count")] == [0, 1, 0, 0]

    client = stack.enter_context(normd.Client(name, tls=tls, affinity="job"))
    held = client.upload(np.array([1, 5], np.float32))
    assert counts("normd_handles") == [0, 1, 0, 0]

    # A new replica that ranks first takes nothing from a client that is under way.
    publish(ips)
    time.sleep(5)
    assert client.download(held).tolist() == [1, 5]

    publish(ips[2:])
    time.sleep(5)
    client.upload(np.ones(2, np.float32))
    assert counts("normd_handles") == [0, 1, 1, 0]
