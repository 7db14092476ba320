"""Group and instance norm whose statistics span tiles, servers and processes."""

import re
import tracemalloc

import normd
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from conftest import ROOT, start_server
from normd.torch import functional
from torch.testing import assert_close

CUTS = [3, 0, 7]


def whole(kind, x, scale, bias):
    y = F.group_norm(x, 2) if kind == "group" else F.instance_norm(x)
    return F.hardswish(y * scale[..., None, None] + bias[..., None, None])


def draw(seed, device="cpu"):
    torch.manual_seed(seed)
    x, dy = torch.randn(2, 3, 8, sum(CUTS), 40, device=device) * 2 + 1
    return x, dy, *torch.randn(2, 3, 8, device=device)


def expected_of(kind, x, dy, scale, bias):
    inputs = [one.double().requires_grad_() for one in (x, scale, bias)]
    y = whole(kind, *inputs)
    return [one.float() for one in (y.detach(), *torch.autograd.grad(y, inputs, dy.double()))]


def joined(parts):
    y, dx, dscale, dbias = (
        [torch.as_tensor(one) for one in same] for same in zip(*parts, strict=True)
    )
    return [torch.cat(y, 2), torch.cat(dx, 2), sum(dscale), sum(dbias)]


@pytest.fixture(scope="module")
def clients(server, second_server):
    with start_server() as third:
        yield [normd.Client(one.address) for one in (server, second_server, third)]


@pytest.mark.parametrize("kind", ["group", "instance"])
def test_three_servers_match_the_whole_tensor(kind, clients):
    x, dy, scale, bias = draw(0)
    norm = normd.Norm(kind, groups=2 if kind == "group" else None, activation="hardswish")
    ranks = list(zip(clients, x.split(CUTS, 2), dy.split(CUTS, 2), strict=True))
    given = {"scale": scale, "bias": bias}
    given["moments"] = [client.moments(norm, part) for client, part, _ in ranks]
    sums = [client.gradient_sums(norm, *own, **given) for client, *own in ranks]
    parts = []
    for client, *own in ranks:
        back = client.backward(norm, *own, gradient_sums=sums, **given)
        parts.append((client.forward(norm, own[0], **given).y, back.dx, back.dscale, back.dbias))
    assert_close(joined(parts), expected_of(kind, x, dy, scale, bias), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "groups", "field"),
    [
        ((4, 8, 5), 2, "N in x.shape"),
        ((2, 16, 5), 4, "C in x.shape"),
        ((2, 8, 5), 2, "norm.groups"),
    ],
)
def test_a_server_names_the_field_in_which_ranks_disagree(shape, groups, field, clients):
    norm, x = normd.Norm("group", groups=4), np.ones((2, 8, 7), np.float32)
    other = clients[1].moments(normd.Norm("group", groups=groups), np.ones(shape, np.float32))
    with pytest.raises(normd.InvalidArgumentError, match=rf"moments\[1\] .* whose {field} is"):
        clients[0].forward(norm, x, moments=[clients[0].moments(norm, x), other])


def test_the_guides_memory_does_not_grow_with_the_volume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/tiles.md").read_text(), re.S)
    names = {}
    exec(code[1], names)
    peaks = []
    for depth in (64, 640):
        shape = (1, 16, depth, 32, 32)
        x, y = (np.lib.format.open_memmap(f"{one}.npy", "w+", np.float32, shape) for one in "xy")
        x[:] = np.random.default_rng(depth).random(shape, np.float32)
        x += np.linspace(0, 3, depth, dtype=np.float32)[:, None, None]
        tracemalloc.start()
        names["normalize_in_tiles"](x, y, 4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        expected = F.silu(F.group_norm(torch.from_numpy(x).double(), 4)).float()
        assert_close(torch.from_numpy(y), expected, rtol=1e-5, atol=1e-5)
    assert x.nbytes / 160 < peaks[1] < min(1.2 * peaks[0], x.nbytes / 20)


def run_rank(rank, device, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    fusion = {"activation": "hardswish", "process_group": dist.group.WORLD}
    norms = {
        "group": lambda x, *rest: functional.group_norm(x, 2, *rest, **fusion),
        "instance": lambda x, *rest: functional.instance_norm(x, None, None, *rest, **fusion),
    }
    results = {}
    for kind, cut, way in [
        *((kind, cut, "eager") for kind in norms for cut in (0, 3)),
        ("group", 4, "compiled"),
        ("instance", 5, "twice differentiable"),
    ]:
        x, dy, *parameters = draw(cut, device)
        x, dy = (one.tensor_split([cut], 2)[rank] for one in (x, dy))
        inputs = [one.requires_grad_() for one in (x, *parameters)]
        compiled = torch.compile(norms[kind], backend="normd", fullgraph=True)
        y = (compiled if way == "compiled" else norms[kind])(*inputs)
        gradients = torch.autograd.grad(y, inputs, dy, create_graph=way.startswith("twice"))
        results[kind, cut] = [one.detach() for one in (y, *gradients)]
    torch.save(results, folder / str(rank))
    for field, shape, groups in [("N in", (2, 8), 2), ("C in", (3, 4), 2), ("num_gr", (3, 8), 4)]:
        x = torch.ones(*(shape if rank else (3, 8)), 5, device=device)
        with pytest.raises(ValueError, match=f"^{field}.* on rank {1 - rank}"):
            functional.group_norm(x, groups if rank else 2, **fusion)
    dist.destroy_process_group()


def test_two_processes_match_the_whole_tensor(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (device, tmp_path), 2)
    first, second = (torch.load(tmp_path / rank) for rank in "01")
    for kind, cut in first:
        expected = expected_of(kind, *draw(cut, device))
        assert_close(joined([first[kind, cut], second[kind, cut]]), expected, rtol=1e-4, atol=1e-4)
