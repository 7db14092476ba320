"""normd.torch, against the torch.nn layers that it stands in for."""

import copy
import re
import urllib.request

import normd
import normd.torch
import pytest
import torch
from torch import nn
from torch.testing import assert_close

LAYERS = [
    ("BatchNorm1d", (4,), {}, (5, 4)),
    ("BatchNorm2d", (4,), {"momentum": None}, (3, 4, 2, 5)),
    ("BatchNorm3d", (4,), {"affine": False, "track_running_stats": False}, (3, 4, 2, 2, 2)),
    ("InstanceNorm1d", (4,), {}, (4, 6)),
    ("InstanceNorm2d", (4,), {"affine": True, "track_running_stats": True}, (3, 4, 2, 5)),
    ("InstanceNorm3d", (4,), {"affine": True}, (2, 4, 2, 2, 3)),
    ("GroupNorm", (2, 4), {}, (3, 4, 5)),
    ("LayerNorm", ((4, 5),), {"bias": False}, (3, 4, 5)),
    ("RMSNorm", (5,), {}, (3, 4, 5)),
    ("SyncBatchNorm", (4,), {}, (3, 4, 5)),
]
each_layer = pytest.mark.parametrize(
    ("name", "args", "options", "shape"), LAYERS, ids=[layer[0] for layer in LAYERS]
)


@pytest.fixture
def remote(server):
    with normd.Client(server.address) as opened:
        yield opened


@pytest.fixture(params=["remote", "local"])
def client(request):
    return normd.Local() if request.param == "local" else request.getfixturevalue("remote")


def twins(client, name, args, options):
    theirs = getattr(nn, name)(*args, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours = getattr(normd.torch, name)(*args, **options, client=client)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def step(module, x, dy):
    x = x.clone().requires_grad_()
    y = module(x)
    return y, torch.autograd.grad(y, [x, *module.parameters()], dy), module.state_dict()


@each_layer
def test_each_layer_matches_its_twin(client, name, args, options, shape, device):
    ours, theirs = (module.to(device) for module in twins(client, name, args, options))
    for training in (True, True, False):
        x, dy = torch.randn(2, *shape, device=device)
        assert_close(
            step(ours.train(training), x, dy),
            step(theirs.train(training), x, dy),
            rtol=1e-4,
            atol=1e-4,
        )


@each_layer
@pytest.mark.parametrize("training", [True, False])
def test_gradcheck(client, name, args, options, shape, training):
    ours = twins(client, name, args, options)[0].double().train(training)
    names = [name for name, _ in ours.named_parameters()]

    def call(x, *parameters):
        return torch.func.functional_call(ours, dict(zip(names, parameters, strict=True)), x)

    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, (x, *ours.parameters()))
    assert torch.autograd.gradgradcheck(call, (x, *ours.parameters()))


def test_the_hessian_of_layer_norm(client):
    layer = normd.torch.LayerNorm(3, client=client)
    hessian = torch.autograd.functional.hessian(lambda x: layer(x)[0], torch.tensor([1.0, 2, 4]))
    assert hessian[0].tolist() == pytest.approx([0.1964, -0.1800, -0.0164], abs=1e-4)


def penalty_gradients(module, x, dy):
    """The gradient of x, and the gradients of a penalty on it."""
    x = x.clone().requires_grad_()
    (dx,) = torch.autograd.grad(module(x).tanh(), x, dy, create_graph=True)
    return dx, *torch.autograd.grad(dx.square().sum(), [x, *module.parameters()])


@each_layer
@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty_matches_the_twin(client, name, args, options, shape, training):
    ours, theirs = (one.double().train(training) for one in twins(client, name, args, options))
    x, dy = torch.randn(2, *shape, dtype=torch.float64)
    assert_close(penalty_gradients(ours, x, dy), penalty_gradients(theirs, x, dy))


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_cuda_tensors_go_by_ipc_and_get_the_wires_bits(server, remote, second_server, dtype):
    x, dy = (
        torch.randn(8, 64, 56, 56, device="cuda", dtype=dtype).to(memory_format=torch.channels_last)
        for _ in "xy"
    )
    layer = nn.GroupNorm(8, 64).cuda()
    by_ipc = step(normd.torch.convert(copy.deepcopy(layer), remote), x, dy)
    page = urllib.request.urlopen(f"http://{server.metrics}/metrics").read().decode()
    assert re.search(r"^normd_regions [1-9]", page, re.M)
    with normd.Client(second_server.address) as no_ipc:
        assert_close(by_ipc, step(normd.torch.convert(layer, no_ipc), x, dy), rtol=0, atol=0)
    assert by_ipc[0].is_contiguous(memory_format=torch.channels_last)


def test_a_pretrained_resnet_keeps_its_top_five(remote):
    timm = pytest.importorskip("timm")
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    ours = normd.torch.convert(copy.deepcopy(theirs), remote)
    assert sum(isinstance(module, normd.torch.BatchNorm2d) for module in ours.modules()) == 20
    # Smooth blobs of colour, at eight scales.
    images = torch.cat(
        [
            nn.functional.interpolate(torch.randn(1, 3, n, n), 224, mode="bicubic")
            for n in (2, 3, 5, 8, 14, 28, 56, 112)
        ]
    )
    with torch.no_grad():
        actual, expected = ours(images), theirs(images)
    assert torch.equal(actual.topk(5).indices, expected.topk(5).indices)
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_training_follows_pytorchs_loss_curve(client):
    theirs = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.Conv2d(8, 8, 3),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.InstanceNorm2d(8, affine=True),
        nn.Flatten(),
        nn.LayerNorm(128),
        nn.Linear(128, 16),
        nn.RMSNorm(16),
        nn.Linear(16, 4),
    )
    images, labels = torch.randn(32, 3, 8, 8), torch.randint(4, (32,))

    def curve(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
        for _ in range(40):
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(images), labels))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    actual = curve(normd.torch.convert(copy.deepcopy(theirs), client))
    assert_close(actual, curve(theirs), rtol=1e-3, atol=1e-4)
    assert actual[-1] < actual[0] / 2
