"""What the backward pass keeps, against PyTorch's own."""

import copy
import itertools

import normd.torch
import pytest
import torch
import torch.nn.functional as F
import torchvision
from normd.torch import functional
from test_accelerate import error, step
from test_backend import bytes_saved
from torch.testing import assert_close


@pytest.mark.parametrize("norms", ["training", "eval", "frozen"])
def test_a_resnet_keeps_no_more_than_in_pytorch(norms, device):
    layer = torchvision.ops.FrozenBatchNorm2d if norms == "frozen" else None
    theirs = torchvision.models.resnet18(norm_layer=layer).train(norms != "eval").to(device)
    ours, x = copy.deepcopy(theirs), torch.randn(4, 3, 64, 64, device=device)
    normd.torch.accelerate(ours)
    assert error(step(ours, x)[1], step(theirs, x)[1]) < 2e-2
    # The saved statistics are all that normd may add.
    assert bytes_saved(ours, x) < bytes_saved(theirs, x) + (64 << 10)


@pytest.mark.parametrize(
    ("training", "activation", "adds", "trains_weight"),
    list(itertools.product((True, False), (None, "relu", "relu6"), (True, False), (True, False))),
)
def test_first_and_second_gradients_with_whatever_was_kept(
    training, activation, adds, trains_weight
):
    x, residual, dy = torch.randn(3, 4, 3, 5, dtype=torch.float64) * 3
    weight, bias, mean, variance = torch.rand(4, 3, dtype=torch.float64) + 0.5
    inputs = [x, bias, *[residual] * adds, *[weight] * trains_weight, dy]
    for one in inputs:
        one.requires_grad_()

    def ours():
        fusion = {"residual": residual if adds else None, "activation": activation}
        return functional.batch_norm(
            x, mean.clone(), variance.clone(), weight, bias, training, **fusion
        )

    def theirs():
        z = F.batch_norm(x, mean.clone(), variance.clone(), weight, bias, training) + (
            residual if adds else 0
        )
        return getattr(F, activation)(z) if activation else z

    def gradients(forward):
        plain = torch.autograd.grad(forward(), inputs[:-1], dy)
        first = torch.autograd.grad(forward(), inputs[:-1], dy, create_graph=True)
        penalty = sum(one.square().sum() for one in first)
        return plain, first, torch.autograd.grad(penalty, inputs, materialize_grads=True)

    assert_close(gradients(ours), gradients(theirs))
