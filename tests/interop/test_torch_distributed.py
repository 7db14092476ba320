"""SyncBatchNorm and DistributedDataParallel, across processes on this host."""

import copy
import functools

import normd
import normd.torch
import pytest
import torch
import torch.distributed as dist
from test_torch_modules import penalty_gradients, step
from torch import nn
from torch.testing import assert_close

LENGTHS = torch.tensor([0, 4, 9, 1, 7, 0, 9])


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


def run_rank(rank, addresses, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    x, dy, state = torch.load(folder / "inputs")
    client = normd.Client(addresses[rank]) if addresses else normd.Local()
    layer = normd.torch.SyncBatchNorm(4, client=client, device=x.device)
    layer.load_state_dict(state)
    x, dy = x.split([2, 5])[rank], dy.split([2, 5])[rank]
    torch.save(step(layer, x, dy), folder / str(rank))
    torch.save(penalty_gradients(layer, x, dy)[1], folder / f"penalty{rank}")

    layer.load_state_dict(state)
    lengths = LENGTHS.split([2, 5])[rank]
    layer.forward = functools.partial(layer.forward, lengths=lengths)
    torch.save(step(layer, x, dy), folder / f"padded{rank}")
    torch.save(penalty_gradients(layer, x, dy)[1], folder / f"padded_penalty{rank}")
    del layer.forward

    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU()).to(x.device)
    if x.is_cuda:
        model.extend([layer, nn.ReLU()])
    normd.torch.accelerate(model)
    parallel = nn.parallel.DistributedDataParallel(model)
    parallel(x).sin().sum().backward()
    torch.save([one.grad for one in model.parameters()], folder / f"averaged{rank}")
    dist.destroy_process_group()


@pytest.mark.parametrize("place", ["remote", "local"])
def test_two_processes_match_one_batch_norm(request, place, device, tmp_path):
    servers = ("server", "second_server") if place == "remote" else ()
    whole = nn.BatchNorm1d(4, device=device)
    nn.init.normal_(whole.weight)
    x, dy = torch.randn(2, 7, 4, 9, device=device) * 3 + 1
    torch.save((x, dy, whole.state_dict()), tmp_path / "inputs")
    addresses = [request.getfixturevalue(name).address for name in servers]
    torch.multiprocessing.spawn(run_rank, (addresses, tmp_path), 2)
    (y0, grads0, state0), (y1, grads1, state1) = (torch.load(tmp_path / rank) for rank in "01")
    padded = normd.torch.BatchNorm1d(4, client=normd.Local(), device=device)
    padded.load_state_dict(whole.state_dict())
    padded.forward = functools.partial(padded.forward, lengths=LENGTHS)
    steps = [torch.load(tmp_path / f"padded{rank}") for rank in "01"]
    penalties = [torch.load(tmp_path / f"padded_penalty{rank}") for rank in "01"]
    y, grads, state = step(padded, x, dy)
    assert_close(
        [torch.cat([one[0] for one in steps]), torch.cat([one[1][0] for one in steps])],
        [y, grads[0]],
        rtol=1e-4,
        atol=1e-4,
    )
    assert_close(steps[1][2], state, rtol=1e-4, atol=1e-4)
    assert_close(torch.cat(penalties), penalty_gradients(padded, x, dy)[1], rtol=1e-4, atol=1e-4)

    y, grads, state = step(whole, x, dy)
    joined = [torch.cat([grads0[0], grads1[0]]), grads0[1] + grads1[1], grads0[2] + grads1[2]]
    assert_close(
        (torch.cat([y0, y1]), joined, state0), (y, list(grads), state), rtol=1e-4, atol=1e-4
    )
    assert_close(state0, state1, rtol=0, atol=0)
    penalties = torch.cat([torch.load(tmp_path / f"penalty{rank}") for rank in "01"])
    assert_close(penalties, penalty_gradients(whole, x, dy)[1], rtol=1e-4, atol=1e-4)
    assert_close(*(torch.load(tmp_path / f"averaged{rank}") for rank in "01"), rtol=0, atol=0)


def capture_the_exchange(_rank, folder):
    dist.init_process_group("nccl", f"file://{folder}/meeting", rank=0, world_size=1)
    theirs = nn.Sequential(nn.BatchNorm2d(64), nn.ReLU()).cuda()
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(theirs))
    normd.torch.accelerate(ours)
    x, dy = torch.randn(2, 8, 64, 28, 28, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours, x, dy), step(theirs, x, dy)
    torch.cuda.synchronize()
    # Any wait on the host would fail the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = step(ours, x, dy)
    x.normal_()
    graph.replay()
    assert_close(results, step(theirs, x, dy), rtol=1e-3, atol=1e-3)
    graph.reset()
    dist.destroy_process_group()


@pytest.mark.usefixtures("_gpu")
def test_the_exchange_over_nccl_is_captured_in_a_graph(tmp_path):
    torch.multiprocessing.spawn(capture_the_exchange, (tmp_path,), 1)
