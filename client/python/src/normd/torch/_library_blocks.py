"""The blocks whose norms are fused with the residuals and activations that follow them.

No block's code is repeated here. Its own forward runs, with a stand-in for `self` that calls each
part through _deferred.py.
"""

import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from . import _check
from ._adapted import adapted_class, library_of
from ._deferred import Block, call_module, resolved
from ._layer import Layer

# The names of the classes, by library. A name may stand for several classes.
_BLOCKS = {
    "torchvision": """
        ResNet BasicBlock Bottleneck ResBottleneckBlock BasicConv2d _DenseLayer
    """,
    "timm": """
        ResNet BasicBlock Bottleneck BottleneckBlock ConvNormAct DenseLayer SEResNetBlock
    """,
    "monai": """
        UnetBasicBlock UnetResBlock ResBlock SegResBlock ResNetBlock ResNetBottleneck AEKLResBlock
        DiffusionUNetResnetBlock
    """,
    "diffusers": """
        ResnetBlock2D TemporalResnetBlock Encoder Decoder TemporalDecoder WanResidualBlock
        QwenImageResidualBlock CogVideoXResnetBlock3D HunyuanVideoResnetBlockCausal3D
        HunyuanVideo15ResnetBlock MochiResnetBlock3D
    """,
    "transformers": """
        ResNetConvLayer ResNetShortCut ResNetBasicLayer ResNetBottleNeckLayer RegNetConvLayer
        RegNetXLayer RegNetYLayer RTDetrConvNormLayer RTDetrResNetConvLayer
        RTDetrResNetBasicLayer RTDetrResNetBottleNeckLayer MobileNetV2ConvLayer MobileViTConvLayer
        Wav2Vec2GroupNormConvLayer Wav2Vec2ConformerConvolutionModule HubertGroupNormConvLayer
        WavLMGroupNormConvLayer
    """,
}
_NAMES = {(library, name) for library, names in _BLOCKS.items() for name in names.split()}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


class _Part:
    """One of a block's modules, as the block's forward sees it."""

    __slots__ = ("_module",)

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_module(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This keeps isinstance true to the module."""
        return type(self._module)


class _StandIn:
    __slots__ = ("_block",)

    def __init__(self, block: Any) -> None:
        object.__setattr__(self, "_block", block)

    def __getattribute__(self, name: str) -> Any:
        """Python would look in vain before each call of a __getattr__, which takes a while."""
        block = _block_of(self)
        module = block._modules.get(name)
        if module is not None and not isinstance(module, _CONTAINERS):
            return _Part(module)
        # The class's own helpers call parts too.
        helper = block._original_class.__dict__.get(name)
        if type(helper) is types.FunctionType and name != "forward":
            return types.MethodType(helper, self)
        return getattr(block, name)

    @property
    def forward(self) -> Any:
        """transformers looks for this on the class of `self`."""
        return _block_of(self).forward

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_block_of(self), name, resolved(value))


_block_of = vars(_StandIn)["_block"].__get__


class LibraryBlock(Block):
    def _run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._original_class.forward(_StandIn(self), *map(resolved, args), **kwargs)


class Sequential(Block):
    def _run(self: Any, input: Any) -> Any:
        for module in self:
            input = call_module(module, input)
        return input


def _inputs(sample: nn.Module) -> Iterator[tuple[torch.Tensor, list[tuple[Any, ...]]]]:
    """Guesses at small inputs, each with the further arguments that it might need."""
    convolutions = [one for one in sample.modules() if isinstance(one, nn.modules.conv._ConvNd)]
    forms = dict.fromkeys((one.in_channels, one.weight.dim() - 2) for one in convolutions)
    widths = {one.in_features for one in sample.children() if isinstance(one, nn.Linear)}
    for size, (channels, rank) in itertools.product((2, 16), forms):
        # A block may take a time embedding, for each sample or for each frame.
        embeddings = [
            torch.randn(2, *frames, width) for width in widths for frames in ((), (size,))
        ]
        rest: list[tuple[Any, ...]] = [(), (None,), *((one,) for one in embeddings)]
        yield torch.randn(2, channels, *[size] * rank), rest
        if rank == 1:
            yield torch.randn(2, size, channels), rest


def _difference(module: nn.Module) -> str | None:
    sample = _check.sample_of(module)
    for x, choices in _inputs(sample):
        compared = 0
        for training, rest in itertools.product(_check.modes(sample), choices):
            theirs, ours = (_check.fork(sample).train(training) for _ in range(2))
            ours.__class__ = adapted_class(LibraryBlock, type(sample))
            expected = _check.outcome(theirs, functools.partial(theirs, x.clone(), *rest))
            if expected is None:
                continue
            if not _check.same(
                expected, _check.outcome(ours, functools.partial(ours, x.clone(), *rest))
            ):
                return "on a small input, the fused block differs from the original"
            compared += 1
        if compared:
            return None
    return "normd found no small input on which to check the fused block"


def may_be_a_block(module: nn.Module) -> bool:
    kind = type(module)
    known = kind.forward is nn.Sequential.forward or (library_of(kind), kind.__name__) in _NAMES
    return known and any(isinstance(child, Layer | Block) for child in module.children())


def find_adapter(module: nn.Module) -> type | str:
    """The adapter for a block, or the reason why it cannot be fused."""
    if type(module).forward is nn.Sequential.forward:
        return Sequential
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "it has a lazy layer; run the model once first"
    with _check.isolated():
        return _difference(module) or LibraryBlock
