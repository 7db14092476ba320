"""Outputs and gradients against PyTorch's float64, through a running server."""

import normd
import normd.torch
import pytest
import torch
from torch.nn import functional

ACTIVATIONS = {
    "UNSPECIFIED": lambda z: z,
    "RELU": functional.relu,
    "LEAKY_RELU": functional.leaky_relu,
    "SILU": functional.silu,
}
SHAPE = (3, 12, 19, 22)


def per_activation(x, weight, bias, running, training):
    flat = [tensor.view(-1) for tensor in (*running, weight, bias)]
    return functional.batch_norm(x.flatten(1), *flat, training).view(x.shape)


# The descriptor's own fields, the parameters' shape, whether it has running statistics, PyTorch.
KINDS = {
    "BATCH": ({}, [12], True, lambda x, w, b, r, t: functional.batch_norm(x, *r, w, b, t)),
    "BATCH_PER_ACTIVATION": ({}, SHAPE[1:], True, per_activation),
    "INSTANCE": ({}, [12], True, lambda x, w, b, r, t: functional.instance_norm(x, *r, w, b, t)),
    "GROUP": ({"groups": 3}, [12], False, lambda x, w, b, *_: functional.group_norm(x, 3, w, b)),
    "LAYER": (
        {"axes": [-2, -1]},
        SHAPE[2:],
        False,
        lambda x, w, b, *_: functional.layer_norm(x, SHAPE[2:], w, b),
    ),
    "RMS": ({}, [22], False, lambda x, w, b, *_: functional.rms_norm(x, [22], w, 1e-5) + b),
}


def assert_close(actual, expected):
    relative = torch.finfo(actual.dtype).eps
    absolute = (1e-12 if actual.dtype == torch.float64 else 1e-5) * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=relative, atol=absolute)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mode", ["TRAINING", "INFERENCE"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_forward_and_backward(server, kind, activation, mode, memory, dtype):
    fields, parameter_shape, has_running, theirs = KINDS[kind]
    x, residual, dy = (torch.randn(SHAPE).to(dtype, memory_format=memory) for _ in range(3))
    inputs = {"x": x, "residual": residual}
    inputs |= {name: torch.randn(parameter_shape) for name in ("scale", "bias")}
    running = {"running_mean": torch.randn(parameter_shape)}
    running["running_variance"] = torch.rand(parameter_shape) + 0.5
    running = running if has_running else {}

    wide = {name: t.double().clone().requires_grad_() for name, t in inputs.items()}
    updated = [tensor.double() for tensor in running.values()]
    z = theirs(wide["x"], wide["scale"], wide["bias"], updated, mode == "TRAINING")
    z = z + wide["residual"]
    dy[z.abs() < 1e-3] = 0
    y = ACTIVATIONS[activation](z)
    y.backward(dy.double())

    norm = {"kind": f"NORM_KIND_{kind}", "mode": f"MODE_{mode}", **fields}
    norm["activation"] = f"ACTIVATION_{activation}"
    forward = server.call("Forward", norm=norm, **inputs, **running)
    assert forward["y"].stride() == x.stride()
    assert_close(forward["y"], y)
    if mode == "TRAINING":
        for name, expected in zip(running, updated, strict=True):
            assert_close(forward[name], expected)
    saved = {name: tensor for name, tensor in forward.items() if name.startswith("saved")}
    backward = server.call("Backward", norm=norm, dy=dy, **inputs, **saved)
    for name, tensor in wide.items():
        assert_close(backward[f"d{name}"], tensor.grad)


@pytest.mark.parametrize("send_saved", [True, False])
def test_uneven_ranks_across_two_servers(server, second_server, send_saved):
    servers = [server, second_server, server]
    xs = [torch.randn(1, 3, 300, 300) + 2, torch.randn(1, 3, 500, 500), torch.randn(0, 3, 8, 8)]
    dys = [torch.randn_like(x) for x in xs]
    affine = {"scale": torch.randn(3), "bias": torch.randn(3)}
    running = {"running_mean": torch.randn(3), "running_variance": torch.rand(3)}
    norm = {"kind": "NORM_KIND_BATCH", "mode": "MODE_TRAINING"}

    def join(parts):
        return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], 1)[None]

    def on_all(method, ranks, **shared):
        pairs = zip(servers, ranks, strict=True)
        return [rank.call(method, norm=norm, **own, **shared) for rank, own in pairs]

    x, scale, bias = (t.double().requires_grad_() for t in (join(xs), *affine.values()))
    updated = [tensor.double() for tensor in running.values()]
    y = functional.batch_norm(x, *updated, scale, bias, training=True)
    y.backward(join(dys).double())

    ranks = [{"x": part} for part in xs]
    moments = [reply["moments"] for reply in on_all("ComputeMoments", ranks)]
    forward = on_all("Forward", ranks, moments=moments, **affine, **running)
    assert_close(join([reply["y"] for reply in forward]), y)
    saved = {name: forward[0][name] for name in ("saved_mean", "saved_inv_variance")}
    for reply in forward:
        assert_close(reply["running_variance"], updated[1])
        assert all(torch.equal(reply[name], tensor) for name, tensor in saved.items())

    ranks = [{"x": part, "dy": dy} for part, dy in zip(xs, dys, strict=True)]
    shared = affine | (saved if send_saved else {"moments": moments})
    sums = [reply["gradient_sums"] for reply in on_all("ComputeGradientSums", ranks, **shared)]
    backward = on_all("Backward", ranks, gradient_sums=sums, **shared)
    assert_close(join([reply["dx"] for reply in backward]), x.grad)
    assert_close(sum(reply["dscale"] for reply in backward), scale.grad)
    assert_close(backward[1]["dbias"], dys[1].double().sum((0, 2, 3)))


@pytest.mark.parametrize("length", [8, 65536])
def test_a_momentum_that_changes_at_every_step(server, length):
    theirs = torch.nn.BatchNorm1d(4, momentum=None)
    ours = torch.nn.Sequential(torch.nn.BatchNorm1d(4, momentum=None))
    with normd.Client(server.address) as client:
        normd.torch.convert(ours, client)
        for step in range(4):
            x = torch.randn(2, 4, length) * (step + 1) + step
            torch.testing.assert_close(ours(x), theirs(x), rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(
                ours[0].state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5
            )
