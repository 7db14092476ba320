"""torch.compile(model, backend="normd"), against eager PyTorch."""

import copy
import logging
import random
import re
from unittest import mock

import normd.torch
import pytest
import torch
import torch.nn.functional as F
import zoo
from normd.torch._compiled import rewriting
from normd.torch._operator import native
from spy import kernel_calls
from test_accelerate import error, step
from torch import nn
from torch._functorch.aot_autograd import aot_module_simplified
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def outcomes(caplog, monkeypatch):
    """Gives a function that lists what the back end has said since it was last asked."""
    torch.compiler.reset()
    monkeypatch.setattr(rewriting, "LEAST_GPU_BYTES", 1)
    caplog.set_level(logging.INFO, "normd.torch")

    def said():
        lines = [one.getMessage() for one in caplog.records if one.name == "normd.torch"]
        caplog.clear()
        return [re.sub(r"normd: (\w+ \w+).*?\]", r"\1", line) for line in lines]

    return said


@pytest.fixture
def _without_codegen(monkeypatch):
    """Inductor takes seconds to compile C++ for a graph. This traces it in the same way."""

    def compile_quickly(module, inputs, _settings):
        return aot_module_simplified(
            module, inputs, lambda graph, _: torch._functorch.aot_autograd.make_boxed_func(graph)
        )

    monkeypatch.setattr(torch._inductor, "compile", compile_quickly)


def by_hand(x, axes, weight=1.5):
    mean = x.mean(axes, keepdim=True)
    return weight * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(axes, keepdim=True) + 1e-3))


def by_var_mean(x, correction):
    variance, mean = torch.var_mean(x, 1, keepdim=True, correction=correction)
    return (x - mean) / (0.1 + variance) ** 0.5


def around_itself(h):
    return F.relu(F.group_norm(h, 2) + h)


def shifted_back(x):
    mean = x.mean((0, 2), keepdim=True)
    return (x - mean) / (x.var((0, 2), correction=0, keepdim=True) + 0.1).sqrt() + mean


def with_a_view_of_the_running_mean(x):
    mean = torch.zeros(4)
    view = mean.view(4, 1)
    return F.relu(F.batch_norm(x, mean, torch.ones(4), training=True, momentum=1.0) + (x + view))


NORMS = {
    "batch": lambda m, x: m.batch(x),
    "group": lambda m, x: m.group(x),
    "instance": lambda m, x: F.instance_norm(x, weight=m.group.weight, eps=1e-3),
    "layer": lambda m, x: (
        by_hand(x, 1, m.group.weight[:, None, None]) + m.group.bias[:, None, None]
    ),
    "rms": lambda m, x: F.normalize(x, dim=1) * 2.0 * m.group.weight.view(-1, 1, 1),
}
ACTIVATIONS = [
    ("relu", lambda y: F.relu(y, inplace=True)),
    ("relu", lambda y: y.relu()),
    ("leaky_relu", lambda y: F.leaky_relu(y, 0.3)),
    ("silu", F.silu),
    ("silu", lambda y: y * torch.sigmoid(y)),
    ("gelu_tanh", lambda y: F.gelu(y, approximate="tanh")),
    ("relu6", nn.ReLU6()),
    ("hardswish", F.hardswish),
    (None, F.hardtanh),
    (None, torch.tanh),
]
# Each of these comes between the norm and what follows it, and says if they may still be joined.
INTERRUPTIONS = {
    "none": True,
    "another layer": True,
    "a write elsewhere": True,
    "a branch": False,
    "a write to the output's view": False,
    "a write to the input's view": False,
    "a change of grad mode": False,
}


class RandomGraph(nn.Module):
    def __init__(self, seed):
        super().__init__()
        pick = random.Random(seed).choice
        self.kind, self.interruption = pick(list(NORMS)), pick([*INTERRUPTIONS, "none", "none"])
        self.activation, self.activate = pick(ACTIVATIONS)
        self.before = pick(["nothing", "bias", "embedding", "shared bias"])
        self.residual = pick([None, "y + r", "r + y", "y += r", "broadcast", "r += y"])
        self.casts = pick([False, True])
        self.modulated = pick([False, True])
        self.convolution, self.other = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.batch, self.group = nn.BatchNorm2d(4, momentum=0.3), nn.GroupNorm(2, 4)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -1, 1)

    def expected(self):
        joined = []
        if self.kind not in ("layer", "rms") and self.before != "shared bias":
            embeds = self.before == "embedding" and self.kind != "batch"
            joined += ["bias"] * (embeds or self.before == "bias") + ["addend"] * embeds
        joined += ["modulation"] * (self.modulated and self.kind in ("group", "instance"))
        adds = self.residual in ("y + r", "r + y", "y += r")
        gated = self.activate is ACTIVATIONS[4][1]
        if (
            INTERRUPTIONS[self.interruption]
            and self.activation
            and (not self.residual or (adds and not gated))
        ):
            joined += ["residual"] * adds + [self.activation]
        return f"took {self.kind}, with {', '.join(joined) or 'nothing joined'}"

    def forward(self, given):
        x = given * 2 if self.before == "nothing" else self.convolution(given)
        extra = x.sum() if self.before == "shared bias" else 0
        if self.before == "embedding":
            x = x + given.mean((2, 3), keepdim=True)
        residual = given.cos() * 1
        y = NORMS[self.kind](self, x)
        if self.modulated and self.kind in ("group", "instance"):
            gain, offset = given[:, :, :2, :1].chunk(2, 2)
            y = offset + y * (1 + gain)
        if self.interruption == "another layer":
            residual = self.other(residual)
        elif self.interruption == "a write elsewhere":
            residual[0].mul_(3)
        elif self.interruption == "a branch":
            extra = extra + y.mean(0)
        elif self.interruption == "a write to the output's view":
            y[0].add_(1)
        elif self.interruption == "a write to the input's view":
            self.group.weight.detach()[:2].mul_(1.5), self.batch.weight.detach()[:2].mul_(1.5)
        with (
            torch.no_grad() if self.interruption == "a change of grad mode" else torch.enable_grad()
        ):
            y = self.finish(y, residual)
        return (
            (y.to(torch.float32) if self.casts else y).reshape(3, -1).sin().view(y.shape)
            + extra
            + residual
        )

    def finish(self, y, residual):
        if self.residual == "y += r":
            y += residual
        elif self.residual == "r += y":
            residual += y
            y = residual * 1
        elif self.residual == "r + y":
            y = residual + y
        elif self.residual:
            y = y + (residual[:1] if self.residual == "broadcast" else residual)
        return self.activate(y)


@pytest.mark.usefixtures("_without_codegen")
@pytest.mark.parametrize("seed", range(80))
def test_a_random_graph_around_a_norm(seed, outcomes):
    theirs, x = RandomGraph(seed).double(), torch.randn(3, 4, 5, 6, dtype=torch.float64)
    ours = copy.deepcopy(theirs)
    compiled = torch.compile(ours, backend="normd", fullgraph=True)
    if theirs.interruption == "a write to the input's view":
        # Autograd itself refuses such a write to a weight that it has saved.
        with torch.no_grad():
            actual, expected = ([model(x), *model.buffers()] for model in (compiled, theirs))
    else:
        actual, expected = step(compiled, x), step(theirs, x)
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    assert outcomes() == [theirs.expected()]


@pytest.mark.usefixtures("_without_codegen")
@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda x: by_hand(x, (0, 2, 3)).relu(), (3, 4, 5, 6), "took batch, with relu"),
        (lambda x: by_hand(x, (2, 3)), (1, 2, 256, 128), "took layer, with nothing joined"),
        (
            lambda x: (
                (x - x.mean(1, True)) * (x.var(1, unbiased=False, keepdim=True) + 0.1).rsqrt()
            ),
            (3, 4, 5),
            "took layer, with nothing joined",
        ),
        (
            lambda x: F.silu(x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-6)),
            (3, 4, 5),
            "took rms, with silu",
        ),
        (
            lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [4]).permute(0, 3, 1, 2),
            (3, 4, 5, 6),
            "took layer, with nothing joined",
        ),
        (
            lambda x: F.instance_norm(x.to(memory_format=torch.channels_last)).view(3, -1),
            (3, 4, 5, 6),
            "took instance, with nothing joined",
        ),
        (lambda x: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 0.1).sqrt(), (3, 4, 5), None),
        (
            lambda x: (x - x.mean(2, True)) / (x.square().mean(1, True) + 0.1).sqrt(),
            (3, 4, 5),
            None,
        ),
        (lambda x: by_var_mean(x, 0).relu(), (3, 4, 5), "took layer, with relu"),
        (lambda x: by_var_mean(x, 1), (3, 4, 5), None),
        (lambda x: x * (x.square().mean(1, True) + 0.1).pow(-0.5), (3, 4, 5), "took rms"),
        (lambda x: x * (x.square().mean(1, True) + 0.1).pow(0.5), (3, 4, 5), None),
        (lambda x: x / torch.sqrt(input=x.square().mean(1, True) + 0.1), (3, 4, 5), None),
        (lambda x: F.group_norm(x, 2, eps=0.0), (3, 4, 5), "left group, because no tuned kernel"),
        (lambda x: around_itself(x + x[:, :, :1]), (3, 4, 5), "took group, with residual, relu"),
        (lambda x: around_itself(x.half().float()), (3, 4, 5), "took group, with residual, relu"),
        (shifted_back, (3, 4, 5), "left batch, because its steps have other users"),
        (with_a_view_of_the_running_mean, (3, 4, 5), "took batch, with nothing joined"),
        (lambda x: F.normalize(x * 1e-10), (2, 1 << 15), None),
        (lambda x: F.normalize(x, p=1), (3, 4, 5), None),
        (lambda x: F.layer_norm(x, [5]), (3, 4, 5), "left layer, because Inductor is as fast"),
        (
            lambda x: F.batch_norm(x, torch.zeros(4), torch.ones(4)),
            (3, 4, 5),
            "left batch, because with frozen",
        ),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_which_norms_are_found_and_taken(function, shape, expected, dynamic, outcomes):
    x, module = torch.randn(shape), zoo.Called(nn.Identity(), lambda _, x: function(x))
    compiled = torch.compile(module, backend="normd", fullgraph=True, dynamic=dynamic)
    assert_close(step(compiled, x), step(module, x), rtol=1e-3, atol=1e-4)
    assert {line[: len(expected)] for line in outcomes()} == ({expected} if expected else set())


@pytest.mark.usefixtures("_without_codegen")
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo(name, outcomes):
    theirs, x = zoo.build(name)
    # Dropout draws other numbers once it is compiled.
    training = "resnet" in name or "unet" in name
    ours = copy.deepcopy(theirs.train(training))
    dynamic = name in (
        "torchvision resnet18",
        "diffusers vae",
        "monai dynunet",
        "transformers llama",
    )
    compiled = torch.compile(ours, backend="normd", dynamic=dynamic)
    for given in (x, torch.cat([x, x[:1]]))[: 1 + dynamic]:
        (y, gradients, buffers), expected = step(compiled, given), step(theirs, given)
        assert (error(y, expected[0]) < 1e-4, error(gradients, expected[1]) < 2e-2) == (True, True)
        assert_close(buffers, expected[2], rtol=1e-3, atol=1e-4)
    said = outcomes()
    assert said or name == "torchvision frozen resnet"
    if name in ("torchvision resnet18", "diffusers vae", "monai dynunet"):
        assert all(line.startswith("took") for line in said)


class Block(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.checkpoints = checkpoints
        self.layers = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1)
        )
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        h = checkpoint(self.layers, x, use_reentrant=False) if self.checkpoints else self.layers(x)
        return F.relu(self.norm(h) + x)


@pytest.mark.parametrize(
    "way", ["plain", "autocast", "dynamic", "checkpoint", "reduce-overhead", "accelerated"]
)
def test_through_inductor(way, device, outcomes):
    theirs, x = Block(way == "checkpoint").to(device), torch.randn(4, 8, 16, 16, device=device)
    ours, options = copy.deepcopy(theirs), {"dynamic": way == "dynamic"}
    if way == "accelerated":
        normd.torch.accelerate(ours)
    if way == "reduce-overhead":
        options["mode"] = way
    compiled = torch.compile(ours, backend="normd", fullgraph=True, **options)
    limit = 0.1 if way == "autocast" else 2e-3
    no_slow_way = mock.patch.object(native, "run", side_effect=AssertionError)
    with torch.autocast(device, torch.bfloat16, way == "autocast"), no_slow_way:
        for given in (x, x + 1, x[: 4 - (way == "dynamic")]):
            actual, expected = step(compiled, given), step(theirs, given)
            assert (actual[0].dtype, actual[0].stride()) == (
                expected[0].dtype,
                expected[0].stride(),
            )
            assert max(error(actual[part], expected[part]) for part in (0, 1)) < limit
            assert_close(actual[2], expected[2], rtol=limit, atol=limit)
    assert set(outcomes()) == {
        "took group, with bias, silu",
        "took batch, with " + "bias, " * (way != "checkpoint") + "residual, relu",
    }


def bytes_saved(model, x):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(x)
    return sum(storages.values())


class Gated(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.gate, self.last = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.norm, self.skip = norm, nn.BatchNorm2d(8)

    def forward(self, x):
        y = F.silu(self.norm(self.first(x)))
        y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        return self.last(F.relu(self.skip(self.last(y)) + self.first(x)))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(8), nn.GroupNorm(2, 8)], ids=["batch", "group"])
def test_it_keeps_no_more_than_inductor_for_a_gate_and_a_residual(norm, device, outcomes):
    theirs, x = Gated(norm).to(device), torch.randn(4, 8, 32, 32, device=device)
    ours = torch.compile(copy.deepcopy(theirs), backend="normd", fullgraph=True)
    plain = torch.compile(copy.deepcopy(theirs), fullgraph=True)
    actual, expected = step(ours, x), step(theirs, x)
    assert max(error(actual[part], expected[part]) for part in (0, 1)) < 2e-3
    assert [line[:4] for line in outcomes()] == ["took", "took"]
    assert bytes_saved(ours, x) < bytes_saved(plain, x) + x.nbytes / 10


def test_no_copy_is_made_between_channels_last_convolutions(device):
    """PyTorch's own instance norm gives a contiguous y."""
    first, last = (nn.Conv3d(8, 8, 3, padding=1) for _ in range(2))
    first.register_forward_pre_hook(lambda _, given: given[0].contiguous())
    theirs = nn.Sequential(first, nn.InstanceNorm3d(8), nn.ReLU(), last)
    theirs.to(device, memory_format=torch.channels_last_3d)
    x = torch.randn(2, 8, 4, 6, 6, device=device).to(memory_format=torch.channels_last_3d)
    compiled = torch.compile(copy.deepcopy(theirs), backend="normd")
    (actual, gradients, _), codes = run_and_get_code(step, compiled, x)
    expected = step(theirs, x)
    assert actual.stride() == expected[0].stride()
    assert max(error(actual, expected[0]), error(gradients, expected[1])) < 2e-3
    contiguous = str(x.contiguous().stride())
    assert ["normd.launch" in code and contiguous not in code for code in codes] == [True, True]


def test_only_a_norm_that_is_read_by_its_strides_takes_the_slow_way():
    """Pooling a channels-last image to one pixel is an as_strided too."""

    def pooled(x):
        return F.adaptive_avg_pool2d(F.group_norm(x, 2), 1)

    def strided(x):
        return F.group_norm(x, 2).as_strided((5, 5), (7, 1))

    x = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last)
    for function in (pooled, strided):
        with mock.patch.object(native, "run", wraps=native.run) as slow_way:
            assert_close(torch.compile(function, backend="normd")(x), function(x))
        assert slow_way.called == (function is strided)


def test_the_caches_options_and_a_users_own_pass(tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, own_pass = torch.randn(2, 4, 6), mock.Mock(spec=["__call__"])

    def run(**options):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(lambda x: F.group_norm(x, 2).relu(), backend="normd", **options)
        assert_close(compiled(x), F.group_norm(x, 2).relu())
        return counters["inductor"]["fxgraph_cache_hit"]

    assert [run(), run()] == [0, 1]
    run(options={"post_grad_custom_post_pass": lambda graph: own_pass()})
    assert own_pass.call_count == 1


def train_on_two_ranks(rank, folder):
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for wrap in (nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        results = []
        for compiles in (False, True):
            torch.manual_seed(0)
            blocks, x = nn.Sequential(Block(), Block()), torch.randn(4, 8, 16, 16) + rank
            for block in blocks if compiles else ():
                block.compile(backend="normd")
            with kernel_calls(), mock.patch.object(native, "call", wraps=native.call) as call:
                model = wrap(blocks)
                model(x).square().sum().backward()
            real = [one for one in call.call_args_list if type(one.args[3]) is torch.Tensor]
            assert len(real) == 8 * compiles
            gradients = [
                getattr(one.grad, "full_tensor", one.grad.clone)() for one in blocks.parameters()
            ]
            results.append(torch.cat([one.flatten() for one in gradients]))
        assert error(*results) < 2e-3
    torch.distributed.destroy_process_group()


def test_blocks_that_are_compiled_one_by_one_under_ddp_and_fsdp2(tmp_path):
    torch.multiprocessing.spawn(train_on_two_ranks, (tmp_path,), nprocs=2)
