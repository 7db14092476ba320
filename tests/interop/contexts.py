"""What people do to a model, before or after `accelerate`.

Each context is a generator that takes a model and its input. It changes the model, and yields a
function that runs a step, or None for the usual step.
"""

import contextlib
import copy
import functools
import pickle
from unittest import mock

import accelerate
import torch
import torch.nn.functional as F
from normd.torch._eager.recipes import looks_like_a_norm
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

ALL = {}
#: In these, every norm runs on PyTorch's own code.
WITHOUT_KERNELS = set()


def context(function=None, *, kernels=True):
    if function is None:
        return functools.partial(context, kernels=kernels)
    ALL[function.__name__] = contextlib.contextmanager(function)
    if not kernels:
        WITHOUT_KERNELS.add(function.__name__)
    return function


def step(call, x, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    with forward():
        y = call(x)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    with backward():
        y.backward(dy)
    return y


def norms(model):
    return [module for module in model.modules() if looks_like_a_norm(module)]


def counting_flops():
    return FlopCounterMode(display=False)


def doubled(forward):
    @functools.wraps(forward)
    def patched(*args, **kwargs):
        return forward(*args, **kwargs) * 2

    return patched


@context
def plain(model, x):
    yield


@context
def evaluation(model, x):
    model.eval()
    yield


@context
def inference_mode(model, x):
    yield torch.inference_mode()(lambda: model.eval()(x))


@context
def channels_last(model, x):
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.preserve_format)
    yield lambda: step(model, x.to(memory_format=layout))


@context
def cumulative_average(model, x):
    for norm in norms(model):
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.momentum = None
    yield lambda: step(lambda x: checkpoint(model, x, use_reentrant=False), x)


@context
def reentrant_checkpoint(model, x):
    yield lambda: step(lambda x: checkpoint(model, x, use_reentrant=True), x)


def checkpointed(model):
    return functools.partial(checkpoint, model, use_reentrant=False)


@context
def checkpoint_with_a_mode_around_forward(model, x):
    yield lambda: step(checkpointed(model), x, forward=counting_flops)


@context
def checkpoint_with_a_mode_around_backward(model, x):
    yield lambda: step(checkpointed(model), x, backward=counting_flops)


@context
def dispatch_mode_around_backward(model, x):
    yield lambda: step(model, x, backward=counting_flops)


@context(kernels=False)
def dispatch_mode(model, x):
    yield lambda: step(model, x, forward=counting_flops)


class HalvesActivations(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function in (F.relu, F.silu, F.layer_norm) else result


@context(kernels=False)
def function_mode(model, x):
    yield lambda: step(model, x, forward=HalvesActivations)


@context
def default_device(model, x):
    with torch.device(x.device):
        yield


@context
def other_default_type(model, x):
    torch.set_default_dtype(torch.float16)
    yield
    torch.set_default_dtype(torch.float32)


@context
def saved_on_the_cpu(model, x):
    yield lambda: step(model, x, forward=torch.autograd.graph.save_on_cpu)


@context
def hooks_that_change_outputs(model, x):
    for module in list(model.modules())[1::3]:
        module.register_forward_hook(lambda _, __, y: y * 1.25 if torch.is_tensor(y) else None)
    yield


@context
def global_hook(model, x):
    def scale(module, _, y):
        return y * 1.25 if looks_like_a_norm(module) else None

    with nn.modules.module.register_module_forward_hook(scale):
        yield


@context(kernels=False)
def patched_norm_classes(model, x):
    with contextlib.ExitStack() as stack:
        for kind in {type(norm) for norm in norms(model)}:
            stack.enter_context(mock.patch.object(kind, "forward", doubled(kind.forward)))
        yield


@context
def patched_neighbour_classes(model, x):
    with contextlib.ExitStack() as stack:
        for kind in (nn.Conv2d, nn.Conv3d, nn.ReLU, nn.SiLU, nn.LeakyReLU, nn.Dropout):
            stack.enter_context(mock.patch.object(kind, "forward", doubled(kind.forward)))
        yield


@context(kernels=False)
def patched_functions(model, x):
    with mock.patch.multiple(F, relu=doubled(F.relu), group_norm=doubled(F.group_norm)):
        yield


@context
def patched_instances(model, x):
    for norm in norms(model)[1::2]:
        norm.forward = doubled(norm.forward)
    yield


@context
def frozen_by_type(model, x):
    for module in model.modules():
        if type(module) in (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm):
            module.eval().requires_grad_(False)
    yield


@context
def offloaded(model, x):
    accelerate.cpu_offload(model.eval(), x.device)
    yield torch.no_grad()(lambda: model(x))


@context
def gradient_penalty(model, x):
    def run():
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = model(x)
        first = next(model.parameters()) if "wav2vec2" in repr(model).lower() else x
        (dx,) = torch.autograd.grad(y.abs().sum(), first, create_graph=True, materialize_grads=True)
        (dx.square().sum() + y.sum()).backward()
        return y

    yield run


@context
def copied(model, x):
    def run():
        twin = copy.copy(pickle.loads(pickle.dumps(copy.deepcopy(model))))
        y = step(twin, x)
        model.load_state_dict(twin.state_dict())
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            own.grad = other.grad
        return y

    yield run
