"""Runs a known block with its norms joined to the additions and activations around them.

No block's code is repeated here. Its forward is traced, the graph is rewritten, and the result runs
for as long as nothing that the trace read has changed.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .entry import Entry, all_are_observed, has_saving_hooks
from .joining import join_norms
from .origins import FUNCTIONAL, functions, functions_are_known
from .tracing import Reads, Trace, Untraceable, is_plain

# The names of the classes, by library. A name may stand for several classes.
_BLOCKS = {
    "torchvision": """
        ResNet BasicBlock Bottleneck ResBottleneckBlock BasicConv2d _DenseLayer
    """,
    "timm": "BasicBlock Bottleneck BottleneckBlock DenseLayer SEResNetBlock Block",
    "monai": """
        UnetBasicBlock UnetResBlock ResBlock SegResBlock ResNetBlock ResNetBottleneck AEKLResBlock
        DiffusionUNetResnetBlock TransformerBlock
    """,
    "diffusers": "ResnetBlock2D TemporalResnetBlock Encoder Decoder HunyuanVideo15ResnetBlock",
    "transformers": """
        ResNetConvLayer ResNetShortCut ResNetBasicLayer ResNetBottleNeckLayer RegNetConvLayer
        RegNetXLayer RegNetYLayer RTDetrConvNormLayer RTDetrResNetConvLayer RTDetrResNetBasicLayer
        RTDetrResNetBottleNeckLayer MobileNetV2ConvLayer MobileViTConvLayer
        Wav2Vec2GroupNormConvLayer Wav2Vec2ConformerConvolutionModule HubertGroupNormConvLayer
        WavLMGroupNormConvLayer LlamaDecoderLayer MistralDecoderLayer GemmaDecoderLayer
        Qwen2DecoderLayer Qwen3DecoderLayer GPT2Block BertSelfOutput BertOutput RobertaSelfOutput
        RobertaOutput ViTLayer
    """,
}
_ACTIVATIONS = {
    "torch": """
        ReLU ReLU6 LeakyReLU SiLU GELU Hardswish Identity Dropout Dropout1d Dropout2d Dropout3d
    """,
    "timm": "GELU GELUTanh",
    "transformers": "SiLUActivation GELUActivation GELUTanh",
}

# A larger part fuses by itself, so that a change to one module has little traced again.
_MOST_OPENED_MODULES = 16
# A block that changes at every call is traced again only now and then.
_FREE_TRACES, _CALLS_PER_TRACE = 16, 64


def _is_listed(kind: type, names: dict[str, str]) -> bool:
    """Sharding gives a module a new subclass, so the class that counts is the author of forward."""
    author = next(base for base in kind.__mro__ if "forward" in vars(base))
    return (
        author is nn.Sequential
        or author.__name__ in names.get(author.__module__.partition(".")[0], "").split()
    )


def is_block(module: nn.Module) -> bool:
    return _is_listed(type(module), _BLOCKS)


def _opens(module: nn.Module) -> bool:
    if is_block(module):
        return len(list(module.modules())) <= _MOST_OPENED_MODULES
    return _is_listed(type(module), _ACTIVATIONS)


class _Program(NamedTuple):
    #: None runs the block's own forward.
    run: Any
    parts: list[Any]
    #: What was read of the block, which the program must not keep alive, and of other modules.
    own_reads: Reads
    reads: list[tuple[nn.Module, Reads]]
    seen: object = None
    #: Why the forward could not be traced.
    failure: str = ""

    def observe(self, block: nn.Module) -> object:
        others = [(reads.now(module), is_plain(module)) for module, reads in self.reads]
        return self.own_reads.now(block), others, functions(FUNCTIONAL)


def _compile(block: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> _Program:
    trace, run, failure = Trace(_opens), None, ""
    try:
        if not functions_are_known():
            raise Untraceable("a function of torch.nn.functional has been patched")
        trace.run(block, args, kwargs)
    except Exception as error:
        failure = str(error) if isinstance(error, Untraceable) else "its path depends on its inputs"
    if not failure and join_norms(trace):
        run = fx.GraphModule({}, trace.graph).forward
    parts = [trace.parts[node] for node in trace.graph.nodes if node in trace.parts]
    own = trace.reads.pop(block, Reads())
    own.attributes.remove("_compiled_call_impl")
    program = _Program(run, parts, own, list(trace.reads.items()), None, failure)
    return program._replace(seen=program.observe(block))


def _form_of(argument: object) -> object:
    return argument if argument is None or type(argument) is bool else type(argument)


def examine(block: nn.Module) -> bool | str:
    """Whether a call with tensors for the required arguments would fuse, or why none could."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = list(inspect.signature(type(block).forward).parameters.values())[1:]
    program = _compile(
        block, [Tensor for one in parameters if one.kind in kinds and one.default is one.empty], {}
    )
    return program.failure or program.run is not None


class BlockEntry(Entry):
    role = "block"
    _programs: dict[object, _Program]
    _misses = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._programs = {}

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A global hook must see each part. In a checkpoint, one may be on for just one of the runs.
        if all_are_observed() or has_saving_hooks():
            return type(module).forward(module, *args, **kwargs)
        given = (*args, *kwargs.values())
        forms = tuple(map(_form_of, given))
        key = (module.training, torch.is_grad_enabled(), forms, *kwargs)
        program = self._programs.get(key)
        if program is None or program.observe(module) != program.seen:
            self._misses += 1
            if self._misses > _FREE_TRACES and self._misses % _CALLS_PER_TRACE:
                return type(module).forward(module, *args, **kwargs)
            named = dict(zip(kwargs, forms[len(args) :], strict=True))
            program = self._programs[key] = _compile(module, forms[: len(args)], named)
        if program.run is None:
            return type(module).forward(module, *args, **kwargs)
        return program.run(
            *[one for one in given if one is not None and type(one) is not bool], *program.parts
        )
