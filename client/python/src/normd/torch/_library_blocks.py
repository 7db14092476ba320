"""The blocks whose norms are fused with the additions and activations around them.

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
from ._addends import CONVOLUTIONS
from ._deferred import Block, call_before_norm, call_module
from ._layer import Layer
from ._lazy import resolved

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

# In these blocks, the named parts give an output that reaches a norm, by way of a bias, a time
# embedding or a skip.
_BEFORE_NORMS = {
    (library, name): parts.split()
    for library, names, parts in [
        ("torchvision", "EncoderBlock", "dropout"),
        ("timm", "Block", "drop_path1"),
        ("monai", "TransformerBlock", "attn"),
        ("diffusers", "ResnetBlock2D TemporalResnetBlock", "conv1"),
        ("diffusers", "BasicTransformerBlock", "attn1 attn2"),
        ("transformers", "LlamaDecoderLayer MistralDecoderLayer GemmaDecoderLayer", "self_attn"),
        ("transformers", "Qwen2DecoderLayer Qwen3DecoderLayer", "self_attn"),
        ("transformers", "GPT2Block", "attn"),
        ("transformers", "BertSelfOutput BertOutput RobertaSelfOutput RobertaOutput", "dropout"),
        ("transformers", "ViTLayer", "dropout"),
        ("transformers", "Wav2Vec2GroupNormConvLayer HubertGroupNormConvLayer", "conv"),
    ]
    for name in names.split()
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


@functools.cache
def _before_norms(kind: type) -> list[str]:
    return _BEFORE_NORMS.get((library_of(kind), kind.__name__), [])


class _Part:
    """One of a block's modules, as the block's forward sees it."""

    __slots__ = ("_call", "_module")

    def __init__(self, module: nn.Module, before_norm: bool) -> None:
        self._module, self._call = module, call_before_norm if before_norm else call_module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, *args, **kwargs)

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
            return _Part(module, name in _before_norms(block._original_class))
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


def _starts_with_norm(module: nn.Module | None) -> bool:
    if isinstance(module, Sequential):
        return _starts_with_norm(next(iter(module._modules.values()), None))
    return isinstance(module, Layer)


class Sequential(Block):
    def _run(self: Any, input: Any) -> Any:
        modules: tuple[Any, ...] = (*self, None)
        for module, following in itertools.pairwise(modules):
            feeds_norm = type(module) in CONVOLUTIONS and _starts_with_norm(following)
            input = (call_before_norm if feeds_norm else call_module)(module, input)
        return input


# The arguments of a block's forward that follow the first.
_Rest = tuple[tuple[Any, ...], dict[str, Any]]


def _image_inputs(sample: nn.Module) -> Iterator[tuple[torch.Tensor, list[_Rest]]]:
    """Guesses at small inputs, each with the further arguments that it might need."""
    convolutions = [one for one in sample.modules() if isinstance(one, nn.modules.conv._ConvNd)]
    forms = dict.fromkeys((one.in_channels, one.weight.dim() - 2) for one in convolutions)
    widths = {one.in_features for one in sample.children() if isinstance(one, nn.Linear)}
    for size, (channels, rank) in itertools.product((2, 16), forms):
        # A block may take a time embedding, for each sample or for each frame.
        embeddings = [
            torch.randn(2, *frames, width) for width in widths for frames in ((), (size,))
        ]
        rest: list[_Rest] = [((), {}), ((None,), {}), *(((one,), {}) for one in embeddings)]
        yield torch.randn(2, channels, *[size] * rank), rest
        if rank == 1:
            yield torch.randn(2, size, channels), rest


def _token_inputs(sample: nn.Module) -> Iterator[tuple[torch.Tensor, list[_Rest]]]:
    """Likewise for a transformer's block."""

    def values(name: str) -> list[int]:
        found = (vars(part).get(name) for part in sample.modules())
        return list(dict.fromkeys(one for one in found if isinstance(one, int)))

    norms = [part for part in sample.children() if isinstance(part, Layer)]
    widths = list(dict.fromkeys(one.numel() for part in norms for one in part.parameters()))
    rest: list[_Rest] = [((), {}), *(((torch.randn(2, 3, width),), {}) for width in widths)]
    for head in values("head_dim"):
        rest.append(((), {"position_embeddings": torch.randn(2, 2, 3, head).unbind()}))
    for width in values("cross_attention_dim"):
        rest.append(((), {"encoder_hidden_states": torch.randn(2, 3, width)}))
    for width in dict.fromkeys(widths + values("in_features")):
        yield torch.randn(2, 3, width), rest


def _difference(module: nn.Module) -> str | None:
    sample = _check.sample_of(module)
    for x, choices in itertools.chain(_image_inputs(sample), _token_inputs(sample)):
        compared = 0
        for training, (rest, named) in itertools.product(_check.modes(sample), choices):
            theirs, ours = (_check.fork(sample).train(training) for _ in range(2))
            ours.__class__ = adapted_class(LibraryBlock, type(sample))
            expected = _check.outcome(theirs, functools.partial(theirs, x.clone(), *rest, **named))
            if expected is None:
                continue
            actual = _check.outcome(ours, functools.partial(ours, x.clone(), *rest, **named))
            if not _check.same(expected, actual):
                return "on a small input, the fused block differs from the original"
            compared += 1
        if compared:
            return None
    return "normd found no small input on which to check the fused block"


def may_be_a_block(module: nn.Module) -> bool:
    kind: Any = type(module)
    known = (
        kind.forward is nn.Sequential.forward
        or (library_of(kind), kind.__name__) in _NAMES
        or any(name in module._modules for name in _before_norms(kind))
    )
    return known and any(isinstance(child, Layer | Block) for child in module.children())


def find_adapter(module: nn.Module) -> type | str:
    """The adapter for a block, or the reason why it cannot be fused."""
    if type(module).forward is nn.Sequential.forward:
        return Sequential
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "it has a lazy layer; run the model once first"
    with _check.isolated():
        return _difference(module) or LibraryBlock
