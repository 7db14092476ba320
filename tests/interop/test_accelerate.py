"""normd.torch.accelerate, against the models as their libraries run them."""

import copy
import pickle
import warnings
from collections import Counter
from types import FunctionType

import normd.torch
import pytest
import timm
import torch
import torchvision
import transformers
import zoo
from normd.torch import accelerate, restore
from normd.torch._eager import joining
from spy import kernel_calls
from torch import nn
from torch.testing import assert_close


@pytest.fixture
def calls():
    with kernel_calls() as seen:
        yield seen


def addend_kind(call):
    if call.addend is None:
        return None
    return "skip" if call.addend[-1] > 1 else "bias" if call.addend[0] == 1 else "embedding"


def step(model, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y = model(x)
    dy = torch.randn(y.shape, device=y.device).to(y.dtype)
    wanted = [x, *(one for one in model.parameters() if one.requires_grad)]
    gradients = torch.autograd.grad(y, wanted, dy, materialize_grads=True)
    return y.detach(), torch.cat([one.flatten() for one in gradients]), list(model.buffers())


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def accelerated(model, **options):
    ours = copy.deepcopy(model)
    return ours, accelerate(ours, **options)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_norm_is_replaced_and_the_model_is_unchanged(name, device, calls):
    theirs, x = zoo.build(name, device)
    ours, report = accelerated(theirs)
    assert report.replaced
    assert (report.left, report.reasons) == ([], {})
    assert list(ours.state_dict()) == list(theirs.state_dict())
    calls.clear()
    for training in (True, False):
        (y, gradients, buffers), expected = (step(m.train(training), x) for m in (ours, theirs))
        assert error(y, expected[0]) < 1e-4
        # A ReLU whose input is within rounding of 0 may go either way.
        assert error(gradients, expected[1]) < 2e-2
        assert_close(buffers, expected[2], rtol=1e-3, atol=1e-4)
    assert len(calls) >= 2 * len(report.replaced)


@pytest.mark.parametrize("name", ["torchvision resnet18", "diffusers vae", "monai dynunet"])
def test_in_float64_the_gradients_are_pytorchs(name):
    theirs, x = zoo.build(name)
    ours, _ = accelerated(theirs.double(), channels_last=True)
    assert_close(step(ours, x.double()), step(theirs, x.double()), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("torchvision resnet18", {("relu", False): 9, ("relu", True): 8, ("none", False): 3}),
        ("transformers resnet", {("relu", False): 7, ("relu", True): 3, ("none", False): 2}),
        ("monai dynunet", {("leaky_relu", False): 7, ("leaky_relu", True): 3, ("none", False): 3}),
        ("diffusers vae", {("silu", False): 22, ("none", False): 2}),
        ("transformers wav2vec2", {("gelu", False): 1, ("none", False): 6}),
    ],
)
def test_each_norm_is_fused_with_what_follows_it(name, expected, calls):
    model, x = zoo.build(name)
    accelerate(model)
    calls.clear()
    model(x)
    assert Counter((call.activation, call.residual) for call in calls) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("diffusers vae", {"bias": 10}),
        ("diffusers unet", {"embedding": 8}),
        ("monai unet", {"bias": 3}),
        ("timm vit", {"skip": 6}),
        ("transformers llama", {"skip": 2}),
        ("transformers gemma", {"skip": 2}),
        ("transformers gpt2", {"skip": 2}),
        ("transformers bert", {"skip": 4}),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_addition_before_a_norm_is_fused(name, expected, autocast, device, monkeypatch, calls):
    theirs, x = zoo.build(name, device)
    ours, _ = accelerated(theirs)
    monkeypatch.setattr(joining, "adds_bias_apart", lambda _: True)
    exact = step(theirs, x)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual, wanted = step(ours, x), step(theirs, x)
    assert Counter(filter(None, map(addend_kind, calls))) == expected
    assert actual[0].dtype == wanted[0].dtype
    for part in (0, 1):
        assert error(actual[part], exact[part]) < 1e-3 + 1.5 * error(wanted[part], exact[part])


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize("name", ["monai unet", "timm vit"])
@torch.no_grad()
def test_a_cuda_graph_gives_the_bits_of_an_eager_call(name, monkeypatch):
    # Otherwise a transposed convolution's bits vary.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    theirs, x = zoo.build(name, "cuda")
    ours, graph = accelerated(theirs.eval())[0], torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        y = ours(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, ours(x))
    assert error(y, theirs(x)) < 2e-3


@pytest.mark.usefixtures("_gpu")
def test_a_small_layer_norm_with_gradients_is_left_to_pytorch_on_a_gpu(calls):
    layer = accelerated(nn.LayerNorm(1000, device="cuda"))[0]
    for rows, records, count in ((8, True, 0), (8, False, 1), (8192, True, 2)):
        with torch.set_grad_enabled(records):
            layer(torch.randn(rows, 1000, device="cuda"))
        assert len(calls) == count


def test_keep_dtype_and_convert_stay_in_16_bits(device):
    x = torch.randn(2, 4, 6, device=device).bfloat16()
    for layer in (nn.GroupNorm(2, 4, device=device), nn.LayerNorm(6, device=device)):
        with torch.autocast(device, torch.bfloat16):
            assert accelerated(layer, keep_dtype=True)[0](x).dtype == torch.bfloat16
            assert normd.torch.convert(layer, normd.Local())(x).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["timm efficientnet", "transformers llama", "diffusers vae"])
def test_copies_keep_working_and_restore_undoes_everything(name, calls):
    theirs, x = zoo.build(name)
    ours, _ = accelerated(theirs.eval(), channels_last=True)
    expected = ours(x)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        calls.clear()
        assert torch.equal(twin(x), expected)
        assert calls
    restore(ours)
    for restored, original in zip(ours.modules(), theirs.modules(), strict=True):
        assert (type(restored), vars(restored).keys()) == (type(original), vars(original).keys())
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("where", ["layer1.0.bn2", "layer1.0.relu", "bn1", None])
def test_a_hook_sees_what_it_would_have_seen(where):
    theirs, x = zoo.build("torchvision resnet18")

    def seen_by_hook(model):
        seen = []

        def hook(module, inputs, output):
            seen.append(output.clone())

        register = nn.modules.module.register_module_forward_hook
        with model.get_submodule(where).register_forward_hook(hook) if where else register(hook):
            model.eval()(x)
        return seen

    assert_close(seen_by_hook(accelerated(theirs)[0]), seen_by_hook(theirs), rtol=1e-3, atol=1e-3)


def test_a_repeated_call_notices_every_change(device):
    theirs = nn.Sequential(nn.BatchNorm2d(4), nn.LeakyReLU(), nn.GroupNorm(2, 4)).to(device)
    ours, x = accelerated(theirs)[0], torch.randn(3, 4, 5, 6, device=device)
    changes = [
        lambda model: None,
        lambda model: setattr(model[0], "eps", 0.5),
        lambda model: setattr(model[0], "momentum", None),
        lambda model: setattr(model[1], "negative_slope", 0.3),
        lambda model: setattr(model[2], "num_groups", 1),
        lambda model: model[0].weight.requires_grad_(False),
        lambda model: setattr(model[0], "track_running_stats", False),
        lambda model: model.eval(),
    ]
    # These hooks give the saved tensors back in another layout.
    relaid = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda one: one)
    for change in changes:
        change(ours), change(theirs)
        for given in (x, x.to(memory_format=torch.channels_last), x[:, :, 1:]):
            assert_close(step(ours, given), step(theirs, given), rtol=1e-3, atol=1e-3)
            with relaid:
                actual = step(ours, given)
            assert_close(actual, step(theirs, given), rtol=1e-3, atol=1e-3)


def test_accelerate_leaves_the_weights_buffers_and_random_state_alone():
    model, _ = zoo.build("timm resnet")
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    accelerate(model)
    assert_close((model.state_dict(), torch.get_rng_state()), (state, random), rtol=0, atol=0)


def test_a_model_on_the_meta_device_can_be_accelerated_before_it_is_loaded():
    theirs, x = zoo.build("timm efficientnet")
    ours = copy.deepcopy(theirs).to("meta")
    assert accelerate(ours).left == []
    ours.load_state_dict(theirs.state_dict(), assign=True)
    assert error(ours.eval()(x), theirs.eval()(x)) < 1e-5


def as_code_of(module, function):
    return FunctionType(function.__code__, vars(module))


def test_a_new_version_of_a_library_is_left_alone(monkeypatch):
    def clamped(self, x):
        return nn.functional.rms_norm(x.clamp(max=100), x.shape[-1:], self.weight, 1e-6)

    def typed(self, x):
        y = self.bn1(self.conv1(x))
        return self.relu(y) if isinstance(y, torch.Tensor) else x

    # A new release's code would have the library's own globals.
    clamped, typed = (as_code_of(torchvision.models.resnet, one) for one in (clamped, typed))
    llama = transformers.models.llama.modeling_llama.LlamaRMSNorm
    block = torchvision.models.resnet.BasicBlock
    monkeypatch.setattr(llama, "forward", clamped)
    monkeypatch.setattr(block, "forward", typed)
    report = accelerate(nn.ModuleDict({"norm": llama(8), "block": block(8, 8)}))
    assert (report.left, report.fused) == (["norm"], [])
    assert report.replaced == ["block.bn1", "block.bn2"]
    assert "something other" in report.reasons["norm"]
    assert [line.split()[:2] for line in str(report).splitlines()[1:3]] == [
        ["norm", "left"],
        ["block", "not"],
    ]


def test_a_norm_that_is_used_twice_updates_its_statistics_once(monkeypatch):
    def twice(self, x):
        y = self.bn1(self.conv1(x))
        return self.relu(y) * (y + x) - torch.cat([y[:1], y[1:].abs()])

    monkeypatch.setattr(
        torchvision.models.resnet.BasicBlock,
        "forward",
        as_code_of(torchvision.models.resnet, twice),
    )
    theirs, x = torchvision.models.resnet.BasicBlock(4, 4), torch.randn(3, 4, 5, 5)
    theirs.relu.inplace = False
    ours, report = accelerated(theirs)
    assert report.fused == []
    assert_close(step(ours, x), step(theirs, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["timm efficientnet", "timm convnext", "transformers llama"])
def test_convert_takes_the_libraries_norms_to_a_server(name, server):
    theirs, x = zoo.build(name)
    with normd.Client(server.address) as client, warnings.catch_warnings():
        warnings.simplefilter("error")
        ours = normd.torch.convert(copy.deepcopy(theirs), client)
        warnings.simplefilter("ignore")
        assert error(step(ours, x)[1], step(theirs, x)[1]) < 1e-3
    with pytest.raises(ValueError, match="closed"):
        ours(x)


@pytest.mark.parametrize("name", ["torchvision resnet18", "timm efficientnet", "diffusers vae"])
def test_an_accelerated_model_compiles_whole(name):
    theirs, x = zoo.build(name)
    torch.compiler.reset()
    compiled = torch.compile(accelerated(theirs)[0], fullgraph=True, backend="eager")
    assert error(compiled(x), theirs(x)) < 1e-5


def test_numbers_held_in_tensors_are_read_at_each_call():
    theirs = nn.Sequential(
        nn.BatchNorm1d(4, torch.tensor(0.1), torch.tensor(0.1)),
        nn.LeakyReLU(torch.tensor(0.1)),
        nn.GroupNorm(2, 4, torch.tensor(0.1)),
        nn.LayerNorm(8, torch.tensor(0.1)),
        nn.RMSNorm(8, torch.tensor(0.1)),
    )
    ours = copy.deepcopy(theirs)
    normd.torch.accelerate(ours)
    x, eps = torch.randn(3, 4, 8), torch.tensor(0.1)
    for _ in range(2):
        assert_close(ours(x), theirs(x))
        assert_close(ours.state_dict(), theirs.state_dict())
        expected = nn.functional.group_norm(x, 2, eps=eps)
        assert_close(normd.torch.functional.group_norm(x, 2, eps=eps), expected)
        held = [one for layer in (*ours, *theirs) for one in vars(layer).values()]
        for number in filter(torch.is_tensor, [eps, *held]):
            number.add_(0.5)


def test_pretrained_resnet_keeps_its_predictions():
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    blobs = [
        nn.functional.interpolate(torch.randn(1, 3, n, n), 224, mode="bicubic") for n in (3, 14)
    ]
    with torch.no_grad():
        actual, expected = (model(torch.cat(blobs)) for model in (accelerated(theirs)[0], theirs))
    assert torch.equal(actual.topk(5).indices, expected.topk(5).indices)


def test_pretrained_wav2vec2_keeps_its_predictions():
    theirs = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    ours, report = accelerated(theirs)
    time = torch.arange(32000) / 16000
    sound = (torch.sin(900 * time * (1 + time)) * torch.sin(9 * time) + 0.1 * torch.randn(32000))[
        None
    ]
    with torch.no_grad():
        actual, expected = ours(sound).logits, theirs(sound).logits
    assert report.left == []
    assert torch.equal(actual.argmax(-1), expected.argmax(-1))
    assert error(actual, expected) < 1e-3


def test_a_pretrained_language_model_keeps_its_text():
    name = "distilbert/distilgpt2"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The mean of", return_tensors="pt")
    ours, report = accelerated(theirs)
    actual, expected = (
        m.generate(**prompt, max_new_tokens=16, do_sample=False) for m in (ours, theirs)
    )
    assert report.left == []
    assert torch.equal(actual, expected)


def test_training_follows_pytorchs_loss():
    theirs, x = zoo.build("timm efficientnet")
    labels = torch.arange(len(x))

    def curve(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.005), []
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(x), labels))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    actual = curve(accelerated(theirs)[0])
    assert_close(actual, curve(theirs), rtol=1e-2, atol=1e-3)
    assert actual[-1] < 0.8 * actual[0]
