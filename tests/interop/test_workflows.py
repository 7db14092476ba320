"""PyTorch's tools and other libraries work on an accelerated model as on any other."""

import copy
import gc
import importlib
import inspect
import re
import sys
import weakref
from operator import attrgetter
from unittest import mock

import diffusers
import normd.torch
import pytest
import timm
import torch
import torchvision
import transformers
import zoo
from conftest import ROOT, output_of
from normd.torch import accelerate, restore
from spy import kernel_calls
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

LlamaRMSNorm = transformers.models.llama.modeling_llama.LlamaRMSNorm


@pytest.fixture
def calls():
    with kernel_calls() as seen:
        yield seen


def pair(model, **options):
    ours = copy.deepcopy(model)
    accelerate(ours, **options)
    return ours, model


def small_block():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())


def gradients(model, x):
    model(x).square().sum().backward()
    return [one.grad for one in model.parameters()]


def test_a_users_own_activation_gets_a_real_tensor(calls):
    class SiLU(nn.Module):
        def forward(self, x):
            assert type(x) is torch.Tensor
            with torch.no_grad():
                self.largest = x.max()
            return x * x.sigmoid()

    ours, theirs = pair(
        nn.Sequential(nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4), SiLU(), nn.Conv2d(4, 2, 1))
    )
    x = torch.randn(2, 2, 3, 3)
    assert_close(gradients(ours, x), gradients(theirs, x), rtol=1e-4, atol=1e-5)
    assert len(calls) == 1


def test_a_recomputation_under_a_mode_gives_the_right_gradient(calls):
    model = pair(nn.Sequential(nn.LayerNorm(4), nn.SiLU()))[0]
    loss = checkpoint(model, torch.tensor([[0.0, 0, 2, 2]]), use_reentrant=False).square().sum()
    with FlopCounterMode(display=False):
        loss.backward()
    assert model[0].weight.grad.tolist() == pytest.approx([0.039, 0.039, 1.356, 1.356], abs=1e-3)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "convert", [accelerate, lambda model: normd.torch.convert(model, normd.Local())]
)
def test_a_checkpoint_that_ends_in_batch_norm_counts_each_update(convert):
    ours, theirs, x = *(nn.BatchNorm1d(4, momentum=None) for _ in "ab"), torch.randn(5, 4)
    convert(ours)
    for model in (ours, theirs):
        checkpoint(model, x, use_reentrant=False).square().sum().backward()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_channels_last_takes_the_gradients_along():
    theirs, x = small_block(), torch.randn(2, 4, 5, 5)
    ours = copy.deepcopy(theirs)
    for model in (ours, theirs):
        gradients(model[0], x)
    for change in (lambda: accelerate(ours, channels_last=True), lambda: restore(ours)):
        change()
        for model in (ours, theirs):
            torch.optim.SGD(model.parameters(), 0.1, fused=True).step()
        assert_close(ours.state_dict(), theirs.state_dict())


def test_modules_keep_their_types_signatures_and_attributes():
    ours, theirs = pair(zoo.build("diffusers unet")[0])
    for own, other in zip(ours.modules(), theirs.modules(), strict=True):
        assert type(own) is type(other)
        assert inspect.signature(own.forward) == inspect.signature(other.forward)
        assert vars(own).keys() >= vars(other).keys()


def test_accelerate_calls_none_of_the_users_objects():
    model, _ = zoo.build("diffusers unet")
    processor, hook = mock.Mock(), mock.Mock()
    model.model.set_attn_processor(processor)
    for module in list(model.modules())[::5]:
        module.register_forward_pre_hook(hook)
    with nn.modules.module.register_module_forward_hook(hook):
        assert accelerate(model).replaced
    assert (processor.call_count, hook.call_count) == (0, 0)


def test_two_norms_of_one_class_may_give_different_types(device):
    theirs = nn.ModuleList(timm.layers.LayerNorm(8) for _ in "ab").to(device)
    theirs[1]._fast_norm = True
    x = torch.randn(2, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        types = [[layer(x).dtype for layer in model] for model in pair(theirs)]
    assert types[0] == types[1]


def test_tracing_scripting_and_export_see_pytorchs_model():
    ours, theirs = pair(torchvision.models.resnet.BasicBlock(4, 4).eval())
    x = torch.randn(3, 4, 5, 5)
    assert torch.fx.symbolic_trace(ours).code == torch.fx.symbolic_trace(theirs).code
    program = torch.export.export(ours, (x,), dynamic_shapes={"x": {0: torch.export.Dim("n")}})
    assert_close(program.module()(x[:2]), theirs(x[:2]))
    if hasattr(torch.jit, "script"):
        assert_close(torch.jit.script(ours)(x), theirs(x))


def test_quantization_finds_and_fuses_the_layers():
    quantization = pytest.importorskip("torch.ao.quantization")
    x, results = torch.randn(3, 4, 5, 5), []
    for model in pair(small_block()):
        model.qconfig = quantization.get_default_qat_qconfig()
        prepared = quantization.prepare_qat(quantization.fuse_modules_qat(model, ["0", "1", "2"]))
        results.append(([type(one) for one in prepared.modules()], prepared(x).tolist()))
    assert results[0] == results[1]


def test_each_of_many_blocks_compiles_by_itself(calls):
    kinds = [type(f"Block{n}", (torchvision.models.resnet.BasicBlock,), {}) for n in range(3)]
    ours, theirs = pair(
        nn.Sequential(
            *(kind(4, 4) for kind in kinds),
            diffusers.models.resnet.ResnetBlock2D(in_channels=4, groups=2, temb_channels=None),
        )
    )
    x, counts = torch.randn(3, 4, 5, 5), []
    for model in (ours, theirs):
        torch.compiler.reset()
        backend = mock.Mock(side_effect=lambda graph, _: graph, spec=["__call__"])
        for block in model:
            block.compile(fullgraph=True, backend=lambda *given, backend=backend: backend(*given))
        with torch._dynamo.config.patch(recompile_limit=3):
            counts.append((model[3](model[:3](x), None), backend.call_count))
    assert_close(*counts)
    assert calls == []


def test_timms_checkpointing_and_transformers(calls):
    for name, turn_on in [
        ("timm resnet", lambda model: model.set_grad_checkpointing(True)),
        ("transformers llama", lambda model: model.model.gradient_checkpointing_enable()),
    ]:
        model, x = zoo.build(name)
        results = []
        for one in pair(model.double()):
            turn_on(one)
            results.append(gradients(one, x.double()))
        assert_close(*results, rtol=1e-3, atol=1e-3)
    assert calls


def test_diffusers_group_offloading(calls):
    theirs, x = zoo.build("diffusers vae")
    ours, cpu = copy.deepcopy(theirs), torch.device("cpu")
    diffusers.hooks.apply_group_offloading(ours.model, cpu, cpu, offload_type="leaf_level")
    report = accelerate(ours)
    assert_close(ours(x), theirs(x), rtol=1e-3, atol=1e-4)
    assert (report.left, len(calls)) == ([], len(report.replaced))


def test_keep_dtype_changes_nothing_without_autocast():
    norm = transformers.models.t5.modeling_t5.T5LayerNorm(8).half()
    x = torch.randn(2, 8)
    assert_close(*(one(x) for one in pair(norm, keep_dtype=True)))


@pytest.mark.parametrize("norm", [LlamaRMSNorm(8), nn.LayerNorm(8), nn.GroupNorm(2, 8)])
@pytest.mark.parametrize("autocast", [False, True])
def test_an_input_may_be_overwritten_if_pytorch_allows_it(norm, autocast, device):
    def gradient(model):
        x = torch.arange(16.0, device=device).view(2, 8).sin().bfloat16().requires_grad_()
        h = x * 2
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            h += model(h)
        try:
            return torch.autograd.grad(h.square().sum(), x)
        except RuntimeError as error:
            return "inplace operation" in str(error)

    assert_close(
        *map(gradient, pair(copy.deepcopy(norm).to(device).bfloat16())), rtol=0.05, atol=0.1
    )


def test_the_report_says_what_will_run(calls):
    video = sys.modules[diffusers.AutoencoderKLLTX2Video.__module__].PerChannelRMSNorm()
    assert accelerate(video).replaced == [""]
    video(torch.randn(1, 4, 2, 3, 3))
    assert len(calls) == 1
    assert accelerate(torchvision.models.mobilenet_v2()).fused == []


def test_exclude_leaves_modules_alone(calls):
    model = nn.Sequential(small_block(), small_block())
    report = accelerate(model, channels_last=True, exclude=["1"])
    assert (report.replaced, report.left) == (["0.1"], [])
    assert vars(model[1][1]).keys() == vars(nn.BatchNorm2d(4)).keys()
    assert model[1][0].weight.is_contiguous()
    model(torch.randn(2, 4, 3, 3))
    assert len(calls) == 1
    with pytest.raises(ValueError, match="exclude has 'head'"):
        accelerate(model, exclude=["head"])


def test_a_block_notices_changes_to_its_parts(calls):
    models, x = pair(small_block()), torch.randn(3, 4, 5, 5)
    hooks = []
    for change, activation in [
        (lambda model: None, "relu"),
        (lambda model: model.__setitem__(2, nn.SiLU()), "silu"),
        (
            lambda model: hooks.append(model[2].register_forward_hook(lambda *call: -call[2])),
            "none",
        ),
        (lambda model: hooks.pop(0).remove(), "silu"),
        (lambda model: model.insert(2, nn.Tanh()), "none"),
        (lambda model: model.__delitem__(2), "silu"),
    ]:
        list(map(change, models))
        assert_close(models[0](x), models[1](x), rtol=1e-4, atol=1e-5)
        assert calls[-1].activation == activation


def test_a_shallow_copy_or_a_replica_runs_on_its_own_weights(calls):
    norm, x = pair(nn.LayerNorm(4))[0], torch.randn(2, 4)
    for twin in (copy.copy(norm), norm._replicate_for_data_parallel()):
        twin._parameters = {"weight": torch.full((4,), 2.0), "bias": None}
        assert_close(twin(x), 2 * norm(x))
    assert len(calls) == 4


def test_a_deleted_model_is_freed_at_once():
    model = pair(torchvision.models.resnet.BasicBlock(4, 4))[0]
    gc.collect()
    model(torch.randn(2, 4, 3, 3))
    gc.collect()
    weights = list(map(weakref.ref, model.parameters()))
    del model
    assert [one() for one in weights] == [None] * len(weights)


def test_a_momentum_that_changes_makes_no_new_plan():
    model, x = pair(nn.BatchNorm1d(4, momentum=None))[0], torch.randn(5, 4)
    model(x)
    no_plans = mock.patch.object(normd.torch._operator.native, "plan", side_effect=AssertionError)
    with no_plans, kernel_calls() as calls, torch.device("cpu"):
        for _ in range(3):
            model(x)
    assert len(calls) == 3


LARGE_MODEL = """
import normd.torch, resource, torch, transformers
with torch.device("meta"):
    model = transformers.LlamaModel(transformers.LlamaConfig(intermediate_size=14336))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
report = normd.torch.accelerate(model)
print(len(report.replaced), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 64 << 10)
"""


def test_accelerating_a_large_model_takes_little_memory():
    assert output_of(sys.executable, "-c", LARGE_MODEL) == "65 True\n"


def test_an_old_pytorch_is_refused_on_import():
    script = (
        "import torch; torch.__version__ = type(torch.__version__)('2.6.0'); import normd.torch"
    )
    with pytest.raises(AssertionError, match="needs PyTorch 2.11 or later; this is 2.6.0"):
        output_of(sys.executable, "-c", script)


def test_the_private_names_that_we_use_are_listed_and_still_there():
    page = (ROOT / "docs/pytorch.md").read_text().partition("## Private names")[2]
    listed = set(re.findall(r"`([\w.]+)`", page))
    importlib.import_module("normd.torch._compiled")
    modules = (nn.Conv2d(1, 1, 1), nn.InstanceNorm2d(1))
    for name in listed:
        owners = (torch,) if name.startswith("torch.") else (*modules, torch.ones(1))
        path = attrgetter(name.removeprefix("torch."))
        found = []
        for owner in owners:
            try:
                found.append(path(owner))
            except AttributeError:
                continue
        assert found, f"normd.torch uses {name}, which PyTorch {torch.__version__} no longer has"
    source = "".join(
        path.read_text() for path in ROOT.glob("client/python/src/normd/torch/**/*.py")
    )
    used = set(re.findall(r"\btorch(?:\.\w+)*?\._(?!_)[\w.]*\w", source))
    assert {name for name in used if not any(one.startswith(name) for one in listed)} == set()
