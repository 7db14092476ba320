"""What people really pass to the Python package, and the places that they call it from."""

import os
import signal

import normd
import numpy as np
import pytest
import torch
from conftest import free_port, start_server

ROW = [-1.224745, 0, 1.224745]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(params=["remote", "local"])
def client(request, server):
    with normd.Local() if request.param == "local" else normd.Client(server.address) as opened:
        yield opened


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        ([1, 2, 3], np.float64),
        (np.array([253, 254, 255], np.uint8), np.float32),
        (np.array([1, 2, 3]) + 2**40, np.float64),
        (OnlyDlpack(np.array([1, 2, 3], np.float32)), np.float32),
        (np.ma.array([1.0, 2, 3], mask=False), np.float64),
    ],
)
def test_integers_and_other_arrays_are_taken(client, x, dtype):
    y = client.layer_norm(x, 3, [1, 1, 1], eps=0)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, ROW, atol=1e-5)


@pytest.mark.parametrize("scalar", [np.array, torch.tensor])
def test_a_number_in_an_array_is_read_at_each_call(client, scalar):
    x, eps = np.array([-1, 1], np.float32), scalar(0.0)
    np.testing.assert_allclose(client.layer_norm(x, 2, eps=eps), [-1, 1])
    eps += 3
    np.testing.assert_allclose(client.layer_norm(x, 2, eps=eps), [-0.5, 0.5])


def test_one_axis_needs_no_list(client):
    y = client.forward(normd.Norm("layer", axes=0, epsilon=0), [[1], [2], [3]]).y
    np.testing.assert_allclose(y[:, 0], ROW, atol=1e-5)


def test_what_would_give_another_number_is_refused(client):
    masked = np.ma.array([1.0, 2, 3, 99], mask=[0, 0, 0, 1])
    with pytest.raises(ValueError, match="x has masked values"):
        client.layer_norm(masked, 4)
    with pytest.raises(ValueError, match="dy has masked values"):
        client.backward(normd.Norm("layer"), masked.data, masked)
    for norm in (client.layer_norm, client.rms_norm):
        with pytest.raises(ValueError, match=r"weight has shape \(3, 1\)"):
            norm(np.eye(3), 3, np.ones((3, 1)))
    with pytest.raises(TypeError, match="running_mean is int64"):
        client.batch_norm(np.eye(3), np.zeros(3, np.int64), np.ones(3), training=True)


def test_a_call_to_loopback_passes_no_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with normd.Client(server.address, retries=0) as client:
        np.testing.assert_allclose(client.layer_norm([1, 2, 3], 3, eps=0), ROW, atol=1e-5)


def test_a_stream_to_a_frozen_server_ends_at_its_time_limit():
    with (
        start_server("--device", "cpu") as server,
        normd.Client(server.address, timeout=1) as client,
    ):
        busy, idle = client.stream(), client.stream()
        for stream in (busy, idle):
            assert stream.layer_norm([1, 2, 3], 3).result(30).shape == (3,)
        server.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
            with pytest.raises(normd.Error, match="DEADLINE_EXCEEDED"):
                busy.layer_norm([1, 2, 3], 3).result(30)
            busy.close()
            idle.close()
        finally:
            server.process.send_signal(signal.SIGCONT)
