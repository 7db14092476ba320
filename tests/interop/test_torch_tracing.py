"""normd.torch under PyTorch's compilers, tracers and transforms, on a server and in the process."""

import copy
import io
import pickle
import warnings

import normd
import normd.torch
import pytest
import torch
import torch.nn.functional as F
from normd.torch import functional
from normd.torch._operator.settings import Settings
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.fixture(params=["remote", "local"])
def client(request):
    if request.param == "local":
        yield normd.Local()
        return
    with normd.Client(request.getfixturevalue("server").address) as opened:
        yield opened


def small_model():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm(5),
        nn.Tanh(),
        nn.RMSNorm(5),
    )
    # A channel that ReLU leaves constant would magnify rounding errors, also PyTorch's own.
    for parameter in model[1:].parameters():
        nn.init.uniform_(parameter, 0.3, 0.9)
    return model


@pytest.fixture(params=["convert", "accelerate"])
def pair(request, client):
    """Ours, theirs and an input."""
    theirs = small_model()
    ours = normd.torch.convert(copy.deepcopy(theirs), client)
    if request.param == "accelerate":
        normd.torch.accelerate(ours)
    torch.compiler.reset()
    return ours, theirs, torch.randn(3, 3, 6, 5)


def step(call, model, x):
    x = x.clone().requires_grad_()
    y = call(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]), list(model.buffers())


def close(actual, expected):
    assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("training", [True, False])
def test_a_whole_graph_compiles(pair, training):
    ours, theirs, x = pair
    compiled = torch.compile(
        ours.train(training), fullgraph=True, backend="aot_eager", dynamic=True
    )
    for rows in (3, 2):
        close(step(compiled, ours, x[:rows]), step(theirs.train(training), theirs, x[:rows]))


def test_export_and_make_fx_give_graphs_that_follow_their_input(pair):
    ours, theirs, x = pair
    ours.eval(), theirs.eval()
    other = torch.randn_like(x)
    close(torch.export.export(ours, (x,)).module()(other), theirs(other))
    close(make_fx(ours)(x)(other), theirs(other))
    close(make_fx(ours, pre_dispatch=True)(x)(other), theirs(other))


def test_a_traced_converted_model_calls_normd(client):
    model = normd.torch.convert(small_model(), client).eval()
    graph = torch.export.export(model, (torch.randn(3, 3, 6, 5),)).graph
    assert sum(node.target == torch.ops.normd.forward.default for node in graph.nodes) == 5


def test_onnx_gets_standard_operators(pair):
    pytest.importorskip("onnxscript")
    ours, _, x = pair
    program = torch.onnx.export(ours[:6].eval(), (x,), dynamo=True, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}


def test_transforms_give_pytorchs_results(pair):
    ours, theirs, x = pair

    def transformed(model):
        model.eval()
        leaf = x.clone().requires_grad_()
        with torch.autograd.forward_ad.dual_level():
            dual = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        y = model(leaf)
        return (
            torch.vmap(model)(torch.stack([x, x + 1])),
            torch.func.grad(lambda x: model(x).sin().sum())(x),
            tangent,
            torch.autograd.grad(y, leaf, torch.stack([y, y.cos()]).detach(), is_grads_batched=True),
        )

    close(transformed(ours), transformed(theirs))


def test_meta_tensors_get_their_shapes(pair):
    ours, _, x = pair
    y, gradients, _ = step(ours.to("meta"), ours, x.to("meta"))
    assert (y.shape, y.is_meta, gradients[0].shape) == ((3, 4, 6, 5), True, x.shape)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(pair, reentrant):
    def gradients(model):
        x = pair[2].clone().requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
        return x.grad, [parameter.grad for parameter in model.parameters()]

    close(gradients(pair[0]), gradients(pair[1]))


def test_a_saved_model_opens_without_its_token(server):
    model = normd.torch.convert(
        small_model(), normd.Client(server.address, token="open-sesame-please")
    )
    file = io.BytesIO()
    torch.save(model.eval(), file)
    assert b"open-sesame-please" not in file.getvalue()
    file.seek(0)
    x = torch.randn(3, 3, 6, 5)
    assert torch.equal(torch.load(file, weights_only=False)(x), model(x))
    assert pickle.loads(pickle.dumps(normd.Local(shared_gpu=True)))._shared_gpu


def test_a_second_convert_takes_the_new_client(client):
    model = normd.torch.convert(small_model(), normd.Client("127.0.0.1:1", retries=0))
    assert normd.torch.convert(model, client)(torch.randn(3, 3, 6, 5)).isfinite().all()


def test_outputs_are_laid_out_as_pytorchs(client):
    x = torch.randn(2, 4, 6)
    layer = normd.torch.LayerNorm(4, client=client)
    close(layer(x.transpose(1, 2)).view(-1), F.layer_norm(x.transpose(1, 2), [4]).view(-1))
    image = torch.randn(2, 4, 3, 5)
    group = normd.torch.GroupNorm(2, 4, client=client)
    assert group(image.transpose(2, 3)).is_contiguous()
    last = image.to(memory_format=torch.channels_last)
    assert group(last).stride() == last.stride()


class Tagged(torch.Tensor):
    pass


def test_tensors_that_the_kernels_cannot_take_go_to_pytorch(client):
    layer, x = normd.torch.LayerNorm(4, client=client), torch.randn(5, 4)
    expected = F.layer_norm(x, [4])
    nested = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    close(layer(nested).values(), expected)
    assert type(layer(x.as_subclass(Tagged))) is Tagged
    close(layer(torch._neg_view(x)), -expected)
    with pytest.raises((RuntimeError, NotImplementedError)):
        layer(x.to_sparse())
    with pytest.raises((RuntimeError, NotImplementedError)):
        layer(x.long())


def test_one_value_for_a_statistic_gives_a_warning(client):
    with pytest.warns(UserWarning, match="PyTorch refuses"):
        normd.torch.BatchNorm1d(4, client=client)(torch.randn(1, 4))
    accelerated = nn.BatchNorm1d(4)
    normd.torch.accelerate(accelerated)
    with pytest.raises(ValueError, match="more than 1 value"):
        accelerated(torch.randn(1, 4))


def test_convert_names_what_it_cannot_reach(client):
    class Noisy(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + torch.rand(())

    model = nn.ModuleDict({"lazy": nn.LazyBatchNorm1d(), "noisy": Noisy(3)})
    model["encoder"] = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        normd.torch.convert(model, client)
    assert [str(one.message).split(": ")[1] for one in caught] == ["lazy", "noisy", "encoder"]


def test_convert_sync_batchnorm_gives_our_layers(client):
    model = normd.torch.SyncBatchNorm.convert_sync_batchnorm(
        normd.torch.convert(small_model(), client)
    )
    assert (type(model[1]), model[1].client) == (normd.torch.SyncBatchNorm, client)


FUNCTIONS = {
    "batch_norm": lambda w, b: (w.new_zeros(4).detach(), w.new_ones(4).detach(), w, b, True),
    "instance_norm": lambda w, b: (None, None, w, b),
    "group_norm": lambda w, b: (2, w, b),
    "layer_norm": lambda w, b: ([4], w, b),
    "rms_norm": lambda w, _: ([4], w),
}


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_fused_function_is_its_three_steps(name, activation, device, client):
    shapes = [(3, 4, 5, 4), 4, 4, (3, 4, 5, 4)]
    inputs = [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]

    def ours(x, weight, bias, residual):
        options = {"residual": residual, "activation": activation, "client": client}
        return getattr(functional, name)(x, *FUNCTIONS[name](weight, bias), **options)

    def theirs(x, weight, bias, residual):
        z = getattr(F, name)(x, *FUNCTIONS[name](weight, bias)) + residual
        return getattr(F, activation)(z) if activation else z

    def derivatives(function):
        y = function(*inputs)
        options = {"materialize_grads": True, "retain_graph": True}
        plain = torch.autograd.grad(y.sin().sum(), inputs, **options)
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True, **options)
        return y, plain, torch.autograd.grad(first[0].square().sum(), inputs, **options)

    assert_close(derivatives(ours), derivatives(theirs))


@pytest.mark.parametrize(
    ("fields", "running"),
    [
        ({"kind": "batch", "momentum": 0.1}, True),
        ({"kind": "batch", "frozen": True, "activation": "relu"}, True),
        ({"kind": "instance", "momentum": 0.1}, True),
        ({"kind": "group", "groups": 2, "activation": "silu"}, False),
        ({"kind": "layer", "last_axes": 1}, False),
        ({"kind": "rms", "last_axes": 1}, False),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("adds", [False, True])
def test_opcheck(fields, running, layout, adds, device):
    x, residual = (torch.randn(3, 4, 5, 4, device=device).to(memory_format=layout) for _ in "xr")
    inputs = [x, torch.randn(4, device=device), torch.randn(4, device=device), residual]
    statistics = [torch.rand(4, device=device) if running else None for _ in "mv"]
    settings = Settings("local", epsilon=1e-5, dtype=torch.float32, **fields)
    addend = torch.randn(x.shape[:2] + (1,) * (x.dim() - 2), device=device) if adds else None
    padded = adds and not settings.axes
    inputs += [addend, torch.arange(len(x), device=device) + 1 if padded else None]
    settings = settings._replace(sums=adds)
    _, _, mean, inv_variance, *_ = torch.ops.normd.forward(*inputs, *statistics, *settings)
    saved = (None if settings.kind == "rms" else mean, inv_variance)
    arriving = (x, residual if adds else None, [True] * 4 + [adds])
    torch.library.opcheck(torch.ops.normd.backward, (*inputs, *saved, *arriving, *settings))
    for one in inputs[: 4 + adds]:
        one.requires_grad_()
    torch.library.opcheck(torch.ops.normd.forward, (*inputs, *statistics, *settings))


def test_inductor_compiles_a_fused_function(device):
    def block(x, weight, mean, variance):
        y = functional.batch_norm(x, mean, variance, weight, training=True, activation="relu")
        return functional.group_norm(y * 2, 2, residual=x, activation="silu").sin()

    def results(function):
        torch.manual_seed(0)
        x, weight = (torch.randn(s, device=device, requires_grad=True) for s in ((3, 4, 8, 8), 4))
        running = torch.rand(2, 4, device=device).unbind()
        running = [one.clone() for one in running]
        y = function(x, weight, *running)
        return y, torch.autograd.grad(y.sum(), (x, weight)), running

    close(results(torch.compile(block, fullgraph=True)), results(block))


@pytest.mark.usefixtures("_gpu")
def test_a_training_step_replays_in_a_cuda_graph():
    theirs = small_model().cuda()
    ours = copy.deepcopy(theirs)
    normd.torch.accelerate(ours)
    x = torch.randn(3, 3, 6, 5, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours, ours, x), step(theirs, theirs, x)
    with torch.cuda.graph(graph, stream=stream):
        results = step(ours, ours, x)
    x.normal_()
    graph.replay()
    close(results, step(theirs, theirs, x))
