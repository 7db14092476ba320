"""The blocks whose norms are fused with the additions and activations around them.

No block's code is repeated here. Its own forward runs, with a stand-in for `self` that calls each
part through _deferred.py.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from . import _check
from ._adapted import adapted_class, library_of
from ._addends import CONVOLUTIONS, fusion_pays, is_plain_tensor
from ._deferred import Block, call_before_norm, call_module
from ._layer import Layer
from ._lazy import resolved
from ._operator.autograd import is_plain_eager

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


def _before_norms(kind: type) -> list[str]:
    return _BEFORE_NORMS.get((library_of(kind), kind.__name__), [])


class _Part(functools.partial[Any]):
    """One of a block's modules, as the block's forward sees it.

    It is made and called for each use of a part, which a partial does without running any Python.
    """

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        """This passes `__class__` on too, which keeps isinstance true to the module."""
        return getattr(_arguments_of(self)[0], name)


_arguments_of = vars(functools.partial)["args"].__get__


class _StandIn:
    """This goes before a block's own class. An instance shares its attributes with the block."""

    _before_norms: list[str]

    def __getattr__(self: Any, name: str) -> Any:
        module = self._modules.get(name)
        if module is None or issubclass(type(module), _CONTAINERS):
            return super().__getattr__(name)  # type: ignore[misc]
        return _Part(call_before_norm if name in self._before_norms else call_module, module)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, resolved(value))


@functools.cache
def _stand_in_class(kind: type) -> type:
    return type(kind.__name__, (_StandIn, kind), {"_before_norms": _before_norms(kind)})


@functools.cache
def _fuses_only_skips(kind: type) -> bool:
    return (library_of(kind), kind.__name__) not in _NAMES


class LibraryBlock(Block):
    def _run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind, args = self._original_class, tuple(map(resolved, args))
        x: Any = args[0] if args and _fuses_only_skips(kind) else None
        if is_plain_tensor(x) and is_plain_eager() and not fusion_pays(x):
            return kind.forward(self, *args, **kwargs)
        stand_in: Any = object.__new__(_stand_in_class(kind))
        object.__setattr__(stand_in, "__dict__", self.__dict__)
        return kind.forward(stand_in, *args, **kwargs)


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
