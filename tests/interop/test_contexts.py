"""Whatever is done to a model, it computes with `accelerate` what it computes without."""

import copy
import functools

import contexts
import pytest
import torch
import zoo
from normd.torch import accelerate, restore
from spy import kernel_calls
from torch.testing import assert_close

# These take seconds for a step, and have no norm or block that the others lack.
SLOW = ("torchvision regnet", "torchvision convnext")
IMPOSSIBLE = (("torchvision vit", "offloaded"), ("transformers wav2vec2", "copied"))


@functools.lru_cache(1)
def built(name, device):
    """float64 keeps a ReLU from going either way. The GPU's kernels do not take it."""
    model, x = zoo.build(name, device)
    dtype = torch.float64 if device == "cpu" else torch.float32
    return model.to(dtype), x[:2].to(dtype)


def outcome(model, x, context, order):
    """`order` says when the model is accelerated."""
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    if order == "before":
        accelerate(model)
    with contexts.ALL[context](model, x) as run, kernel_calls() as calls:
        if order == "after":
            accelerate(model)
        results, counts = [], []
        for _ in range(2):
            torch.manual_seed(1)
            y = run() if run else contexts.step(model, x)
            gradients = [one.grad for one in (x, *model.parameters()) if one.grad is not None]
            results.append(
                (y.dtype, y.stride(), copy.deepcopy([y.detach(), gradients, [*model.buffers()]]))
            )
            counts.append(len(calls))
            restore(model)
    return results, counts


def error(actual, expected):
    assert [(one.shape, one.dtype) for one in actual] == [
        (one.shape, one.dtype) for one in expected
    ]
    gap = sum(
        (a.double() - b.double()).square().sum() for a, b in zip(actual, expected, strict=True)
    )
    return (gap / (1e-30 + sum(one.double().square().sum() for one in expected))) ** 0.5


@pytest.mark.parametrize("context", contexts.ALL)
@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name not in SLOW])
def test_a_model_is_unchanged_in_each_context_and_after_restore(name, context, device):
    if (name, context) in IMPOSSIBLE:
        pytest.skip("PyTorch itself fails")
    model, x = built(name, device)
    # Some libraries' norms compute in float32, whatever their input's type.
    exact = device == "cpu" and not any(one in name for one in ("llama", "gemma", "t5", "wan"))
    limits = (1e-9, 1e-7, 1e-9) if exact else (1e-4, 2e-2, 1e-4)
    expected, _ = outcome(model, x, context, None)
    # Between them, the models take each context in both orders.
    order = ("before", "after")[(list(zoo.ZOO).index(name) + list(contexts.ALL).index(context)) % 2]
    actual, (count, count_after_restore) = outcome(model, x, context, order)
    assert (count > 0, count_after_restore) == (context not in contexts.WITHOUT_KERNELS, count)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours[:2] == theirs[:2]
        for own, other, limit in zip(ours[2], theirs[2], limits, strict=True):
            own, other = ([one] if torch.is_tensor(one) else one for one in (own, other))
            assert error(own, other) <= limit


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_each_norm_gives_pytorchs_type_and_strides(name, last, autocast, device):
    theirs, x = zoo.build(name, device)
    if last and x.dim() > 3:
        x = x.to(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)
    ours = copy.deepcopy(theirs)
    report = accelerate(ours)

    def layouts(model):
        seen = []
        for one in report.replaced:
            norm = model.get_submodule(one)
            norm.register_forward_hook(lambda _, __, y: seen.append((y.dtype, y.shape, y.stride())))
        with torch.autocast(device, torch.bfloat16, enabled=autocast), torch.no_grad():
            model.eval()(x)
        return seen

    with kernel_calls() as calls:
        assert layouts(ours) == layouts(theirs)
    assert len(calls) >= len(report.replaced)


def train_sharded(rank, folder, order):
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for name in ("monai dynunet", "transformers llama"):
        results = []
        for when in (None, order):
            model, x = zoo.build(name)
            if when == "before":
                accelerate(model)
            for module in (*contexts.norms(model)[::2], model):
                fully_shard(module, mesh=mesh)
            if when == "after":
                assert accelerate(model).left == []
            with kernel_calls() as calls:
                y = contexts.step(model, x + rank)
            assert len(calls) >= len(contexts.norms(model)) * bool(when)
            gradients = [
                one.grad.full_tensor() for one in model.parameters() if one.grad is not None
            ]
            results.append((y, gradients, restore(model)(x)))
        assert_close(results[1][::2], results[0][::2], rtol=1e-3, atol=1e-4)
        assert error(results[1][1], results[0][1]) < 2e-2
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("order", ["before", "after"])
def test_fsdp2_on_two_ranks(tmp_path, order):
    torch.multiprocessing.spawn(train_sharded, (tmp_path, order), nprocs=2)
