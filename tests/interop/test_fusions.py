"""The addend, scale_offset, GELU and lengths, through the doors that Python and normctl open."""

import contextlib
import functools
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import normd
import normd.torch
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import BUILD
from normd._proto import message_class
from normd.torch import functional
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

LENGTHS = [5, 0, 2]
GROUP = ["--kind", "group", "--groups", "2"]


@pytest.fixture(params=["remote", "local"])
def client(request):
    if request.param == "local":
        yield normd.Local()
    else:
        with normd.Client(request.getfixturevalue("server").address) as opened:
            yield opened


def padded(x, lengths=LENGTHS):
    x = x.clone()
    for sample, length in zip(x, lengths, strict=True):
        sample[:, length:] = torch.nan
    return x


def each_alone(norm, x, lengths=LENGTHS):
    """PyTorch's norm of each sample's real part, with zeros after it."""
    y = torch.zeros_like(x)
    for n, length in enumerate(lengths):
        if length:
            y[n, :, :length] = norm(x[n : n + 1, :, :length])[0]
    return y


def joined(norm, x, lengths=LENGTHS):
    whole = norm(torch.cat([x[n, :, :length] for n, length in enumerate(lengths)], 1)[None])[0]
    y = torch.zeros_like(x)
    for n, part in enumerate(whole.split(lengths, 1)):
        y[n, :, : part.shape[1]] = part
    return y


@pytest.fixture
def worked():
    """The inputs of a call with every new field, and what PyTorch makes of them."""
    x, dy, dsum = (padded(one) for one in torch.randn(3, 3, 4, 5))
    inputs = {"x": x, "addend": torch.randn(3, 4, 1), "scale": torch.randn(4)}
    leaves = {name: one.nan_to_num().requires_grad_() for name, one in inputs.items()}
    total = each_alone(lambda real: real, leaves["x"] + leaves["addend"])
    y = each_alone(lambda real: F.gelu(F.group_norm(real, 2, leaves["scale"] + 1)), total)
    gradients = torch.autograd.grad((y, total), [*leaves.values()], (dy, dsum))
    outputs = {"y": y.detach(), "sum": total.detach()}
    outputs |= dict(zip(("dx", "daddend", "dscale"), gradients, strict=True))
    return inputs, {"dy": dy, "dsum": dsum}, outputs


def assert_matches(actual, expected, *names):
    for name in names:
        assert_close(torch.tensor(np.asarray(actual[name])), expected[name], rtol=1e-4, atol=1e-4)


def test_the_python_clients(client, worked):
    inputs, arriving = ({k: v.numpy() for k, v in part.items()} for part in worked[:2])
    norm = normd.Norm("group", groups=2, activation="gelu", scale_offset=1)
    forward = client.forward(norm, **inputs, lengths=LENGTHS, outputs=["y", "sum"])
    backward = client.backward(norm, **inputs, **arriving, lengths=np.array(LENGTHS, np.int32))
    assert_matches(forward.arrays | backward.arrays, worked[2], *worked[2])
    del inputs["x"], inputs["addend"]
    from_sum = client.backward(norm, forward.sum, **inputs, **arriving, lengths=LENGTHS)
    assert_matches(from_sum.arrays, worked[2], "dx", "dscale")


def test_local_takes_lengths_where_x_is(device, worked):
    x = worked[0]["x"].to(device)
    expected = each_alone(lambda real: F.group_norm(real, 2), x)
    for lengths in (LENGTHS, torch.tensor(LENGTHS, device=device, dtype=torch.int32)):
        assert_close(normd.Local().group_norm(x, 2, lengths=lengths), expected)
    if device == "cuda":
        cupy = pytest.importorskip("cupy")
        y = normd.Local().group_norm(cupy.from_dlpack(x), 2, lengths=cupy.array(LENGTHS))
        assert_close(torch.from_dlpack(y), expected)


def test_the_messages_alone(server, worked):
    norm = {"kind": "NORM_KIND_GROUP", "groups": 2, "activation": 4, "scale_offset": 1}
    reply = server.call("Backward", norm=norm, lengths=LENGTHS, **worked[0], **worked[1])
    assert_matches(reply, worked[2], "dx", "daddend", "dscale")
    assert sorted(reply["applied"]) == ["addend", "dsum", "lengths", "scale_offset"]
    assert "applied" not in server.call("Forward", norm={"kind": 5}, x=torch.randn(2, 3))


def test_kserve(server, worked):
    triton = pytest.importorskip("tritonclient.grpc")

    def infer(model, tensors, *outputs):
        arrays = {name: one.numpy() for name, one in tensors.items()}
        inputs = [
            triton.InferInput(name, one.shape, triton.np_to_triton_dtype(one.dtype))
            for name, one in arrays.items()
        ]
        with triton.InferenceServerClient(server.address) as opened:
            result = opened.infer(
                model,
                [made.set_data_from_numpy(arrays[made.name()]) for made in inputs],
                outputs=[triton.InferRequestedOutput(name) for name in outputs],
                parameters={"groups": 2, "activation": "gelu", "scale_offset": "1"},
            )
        assert_matches({name: result.as_numpy(name) for name in outputs}, worked[2], *outputs)

    inputs = worked[0] | {"lengths": torch.tensor(LENGTHS)}
    infer("group_norm", inputs, "y", "sum")
    infer("group_norm_backward", inputs | worked[1], "dx", "daddend")
    for lengths, text in [([5, 6, 2], r"lengths\[1\] is 6"), ([5.0, 0, 2], "expected INT64")]:
        with pytest.raises(triton.InferenceServerException, match=text):
            infer("group_norm", inputs | {"lengths": torch.tensor(lengths)}, "y")


def normctl(address, *flags):
    command = [BUILD / "bin/normctl", *flags, "--server", address]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_normctl(server, worked, tmp_path):
    given, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    flags = [given, *GROUP, "--activation", "gelu", "--scale-offset", "1", "-o", out]
    save_file(worked[0], given)
    done = normctl(server.address, "forward", *flags, "--lengths", "5,0,2", "--out-sum", out)
    assert done.returncode == 0, done.stderr
    assert_matches(load_file(out), worked[2], "y", "sum")
    save_file(worked[0] | worked[1] | {"lengths": torch.tensor(LENGTHS)}, given)
    assert normctl(server.address, "backward", *flags).returncode == 0
    assert_matches(load_file(out), worked[2], "dx", "daddend", "dscale")
    load = ["bench", "--sample", "3x4x5", *GROUP, "--verify", "--seconds", "0.1", "--warmup", "0"]
    assert normctl(server.address, *load, "--lengths", "5,0,2").returncode == 0
    assert "lengths[2] is 9" in normctl(server.address, *load, "--lengths", "5,0,9").stderr


@pytest.mark.parametrize(
    ("fields", "arguments", "text"),
    [
        ({}, {"lengths": [5, 6, 2]}, r"lengths\[1\] is 6; expected 0 to 5"),
        ({}, {"lengths": [5, -1, 2]}, r"lengths\[1\] is -1"),
        ({}, {"lengths": [5, 2]}, r"lengths has shape \[2\]"),
        ({}, {"lengths": []}, "lengths"),
        ({}, {"lengths": [5.0, 1.5, 2.0]}, "lengths is float64"),
        ({"kind": "layer"}, {"lengths": LENGTHS}, "lengths was sent; layer norm"),
        ({}, {"addend": np.ones((4, 1), np.float32)}, "addend.shape"),
        ({}, {"addend": np.ones((3, 2, 1), np.float32)}, "addend.shape"),
        ({}, {"outputs": ["sum"]}, "outputs lists sum"),
        ({"scale_offset": 1}, {}, "scale_offset is 1 and scale is missing"),
    ],
)
def test_a_bad_field_is_named(client, fields, arguments, text):
    with pytest.raises((normd.InvalidArgumentError, ValueError, TypeError), match=text):
        client.forward(
            normd.Norm(**{"kind": "batch"} | fields), np.ones((3, 4, 5), np.float32), **arguments
        )


def test_ranks_on_different_servers_exchange_their_true_counts(client):
    x, norm = padded(torch.randn(3, 4, 5)), normd.Norm("batch")
    ranks = [(x[:2].numpy(), LENGTHS[:2]), (x[2:].numpy(), LENGTHS[2:])]
    moments = [client.moments(norm, own, lengths=lengths) for own, lengths in ranks]
    assert [one[0, 0] for one in moments] == [5, 2]
    parts = [client.forward(norm, own, lengths=some, moments=moments).y for own, some in ranks]
    expected = joined(lambda real: F.batch_norm(real, None, None, training=True), x)
    assert_close(torch.from_numpy(np.concatenate(parts)), expected)


@contextlib.contextmanager
def older_server(server):
    """Passes calls on to `server` without the fields that the first release did not know."""

    def forget(request):
        for name in {"addend", "dsum", "lengths"} & set(request.DESCRIPTOR.fields_by_name):
            request.ClearField(name)
        request.norm.ClearField("scale_offset")

    def unary(method, data, _context):
        request = message_class(f"{method}Request").FromString(data)
        if method != "GetServerInfo":
            forget(request)
        stub = server.channel.unary_unary(f"/normd.v1.NormService/{method}")
        return stub(request.SerializeToString())

    def stream(messages, _context):
        def forgetting():
            for data in messages:
                message = message_class("CallStreamRequest").FromString(data)
                for call in message.calls:
                    forget(getattr(call, call.WhichOneof("request")))
                yield message.SerializeToString()

        yield from server.channel.stream_stream("/normd.v1.NormService/CallStream")(forgetting())

    handlers = {
        method: grpc.unary_unary_rpc_method_handler(functools.partial(unary, method))
        for method in ("Forward", "Backward", "ComputeMoments", "GetServerInfo")
    }
    handlers["CallStream"] = grpc.stream_stream_rpc_method_handler(stream)
    service = grpc.method_handlers_generic_handler("normd.v1.NormService", handlers)
    proxy = grpc.server(ThreadPoolExecutor(4), [service])
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        proxy.stop(0).wait()


def test_a_server_that_ignores_a_field_gives_an_error_and_no_numbers(server):
    x, batch = np.ones((3, 4, 5), np.float32), normd.Norm("batch")
    with older_server(server) as address, normd.Client(address) as old, old.stream() as stream:
        assert old.forward(batch, x).y.shape == x.shape
        for name, call in [
            ("addend", lambda: old.forward(batch, x, addend=x)),
            ("dsum", lambda: old.backward(batch, x, x, dsum=x)),
            ("lengths", lambda: old.moments(batch, x, lengths=LENGTHS)),
            ("lengths", lambda: stream.forward(batch, x, lengths=LENGTHS).result()),
            ("scale_offset", lambda: old.forward(normd.Norm("rms", scale_offset=1), x, scale=x)),
        ]:
            with pytest.raises(normd.Error, match=f"did not apply {name}"):
                call()
        sample = ["--sample", "3x4x5", *GROUP, "--lengths", "5,0,2"]
        load = ["bench", *sample, "--seconds", "0.1", "--warmup", "0"]
        for command in (["forward", *sample], load, [*load, "--transport", "stream"]):
            done = normctl(address, *command)
            assert done.returncode == 1
            assert "did not apply lengths" in done.stdout + done.stderr


NORMS = {
    "batch": lambda x, w, **fusion: functional.batch_norm(x, None, None, w, None, True, **fusion),
    "frozen": lambda x, w, **fusion: functional.batch_norm(
        x, x.new_full([4], 0.5), x.new_full([4], 2), w, **fusion
    ),
    "instance": lambda x, w, **fusion: functional.instance_norm(x, weight=w, **fusion),
    "group": lambda x, w, **fusion: functional.group_norm(x, 2, w, **fusion),
    "layer": lambda x, w, **fusion: functional.layer_norm(x, 4, w, **fusion),
    "rms": lambda x, w, **fusion: functional.rms_norm(x, 4, w, 1e-3, **fusion),
}


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("addend_shape", [(3, 4, 4), (3, 4, 1), (1, 4, 1)])
@pytest.mark.parametrize("return_sum", [False, True])
def test_gradcheck(kind, addend_shape, return_sum, device):
    def function(x, weight, addend):
        return NORMS[kind](
            x,
            weight,
            addend=addend,
            return_sum=return_sum,
            lengths=None if kind in ("layer", "rms") else torch.tensor([4, 0, 3], device=device),
            scale_offset=1,
            activation="gelu" if return_sum else "gelu_tanh",
        )

    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((3, 4, 4), (4,), addend_shape)
    ]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    for alone in range(3):
        some = [one if i == alone else one.detach() for i, one in enumerate(inputs)]
        outputs = torch.utils._pytree.tree_leaves(function(*some))
        loss = sum(one.sin().sum() for one in outputs)
        plain = torch.autograd.grad(loss, some[alone], retain_graph=True)
        assert_close(torch.autograd.grad(loss, some[alone], create_graph=True), plain)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_fused_skip_has_the_bits_of_an_add_followed_by_a_norm(client, dtype, device):
    x, skip = torch.randn(2, 64, 768, device=device).to(dtype)
    weight = torch.randn(768, device=device)
    y, total = functional.rms_norm(x, 768, weight, addend=skip, return_sum=True, client=client)
    assert torch.equal(total, x + skip)
    assert_close(y, functional.rms_norm(x + skip, 768, weight, client=client))


@pytest.mark.parametrize("way", ["eager", "compiled", "transformed"])
@pytest.mark.parametrize("kind", ["BatchNorm2d", "InstanceNorm2d", "GroupNorm"])
def test_layers_leave_padding_out(client, kind, way, device):
    arguments = (2, 4) if kind == "GroupNorm" else (4, 1e-5, 0.1, True, True)
    theirs = getattr(nn, kind)(*arguments, device=device)
    ours = getattr(normd.torch, kind)(*arguments, device=device, client=client)
    x, dy = (padded(one) for one in torch.randn(2, 3, 4, 5, 3, device=device))
    lengths = torch.tensor(LENGTHS, device=device)
    torch.compiler.reset()
    layer = torch.compile(ours, fullgraph=True, backend="aot_eager") if way == "compiled" else ours
    for training in (True, False):
        ours.train(training), theirs.train(training)
        given, clean = x.clone().requires_grad_(), x.nan_to_num().requires_grad_()
        # Forward-mode differentiation leaves a call to PyTorch's own operators.
        with (
            torch.autograd.forward_ad.dual_level()
            if way == "transformed"
            else contextlib.nullcontext()
        ):
            y = layer(given, lengths)
        if kind == "InstanceNorm2d" and training:
            # The running statistics move once, toward the mean over the samples that have elements.
            real = [x[n, :, :length].flatten(1) for n, length in enumerate(LENGTHS) if length]
            theirs.running_mean.lerp_(torch.stack([one.mean(1) for one in real]).mean(0), 0.1)
            theirs.running_var.lerp_(torch.stack([one.var(1) for one in real]).mean(0), 0.1)
            theirs.momentum = 0
        expected = (joined if kind == "BatchNorm2d" else each_alone)(theirs, clean)
        assert_close(
            (y, torch.autograd.grad(y, [given, *ours.parameters()], dy), ours.state_dict()),
            (
                expected,
                torch.autograd.grad(expected, [clean, *theirs.parameters()], dy),
                theirs.state_dict(),
            ),
            rtol=1e-4,
            atol=1e-4,
        )


def test_in_pytorch_a_bad_length_is_refused_unless_it_is_on_the_gpu(device):
    x, bad = torch.randn(3, 4, 5, device=device), torch.tensor([5, 1 << 40, -1])
    if x.is_cuda:
        y = functional.group_norm(x, 2, lengths=bad.cuda())
        assert_close(y[0], F.group_norm(x, 2)[0])
        assert y[1:].isnan().all()
    running = torch.ones(2, 4, device=device)
    for call in (functional.batch_norm, normd.Local().batch_norm):
        with pytest.raises(ValueError, match="lengths"):
            call(x, *running, training=True, lengths=bad)
    assert (running == 1).all()
    with pytest.raises(ValueError, match="lengths is"):
        functional.group_norm(x, 2, lengths=[5, 6, 1])
