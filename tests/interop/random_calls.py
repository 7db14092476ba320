"""Seeded calls over all fields. The operands come from the kernels' own table."""

import dataclasses
import math
import typing

import ml_dtypes
import normd
import normd_kernels
import numpy as np


class Operand(typing.NamedTuple):
    number: int
    name: str
    is_input: bool
    confirmed: bool
    method: str
    kind: str


TABLE = [Operand(*row) for row in normd_kernels.operands()]
FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
RUNNING = ("running_mean", "running_variance")
SAVED = ("saved_mean", "saved_inv_variance")
SHARDS = ("moments", "gradient_sums")
ACTIVATIONS = (None, *typing.get_args(normd._calls.ActivationName))


@dataclasses.dataclass
class Call:
    method: str
    norm: normd.Norm
    #: Arrays by name. A shard's entry is a list of them, one for each rank.
    inputs: dict
    outputs: list
    quant_scale: float = 0

    def run(self, client, inputs=None, **more):
        """Gives a Result, or whatever stands for one with this client."""
        arguments = (inputs or self.inputs) | more
        if self.outputs:
            arguments["outputs"] = self.outputs
        if self.quant_scale:
            arguments["quant_scale"] = self.quant_scale
        return client._result(self.method, self.norm, **arguments)


class _Drawing:
    def __init__(self, seed, large):
        self.random = np.random.default_rng(seed)
        self.method = self.pick(
            "Forward", "Backward", "Forward", "Backward", "ComputeMoments", "ComputeGradientSums"
        )
        kinds = sorted(
            {one.kind for one in TABLE if one.method == self.method and one.name == "shard"}
        )
        self.kind = self.pick(*kinds or ["batch", *sorted({one.kind for one in TABLE})])
        self.last = self.kind not in ("layer", "rms") and self.chance(0.3)
        n, c, width = self.pick(2, 3), self.pick(4, 6), 80_000 if large else self.pick(5, 24, 200)
        self.shape = (n, width, 4, c) if self.last else (n, c, width, 4)
        self.dtype = np.float32 if large else self.pick(*FLOATS)
        self.channels, self.axes = c, self.pick((3,), (2, 3), (1,))

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, share=0.5):
        return self.random.random() < share

    def values(self, shape, dtype=None, positive=False):
        values = self.random.random(shape, np.float32) * 2 + (0.5 if positive else -0.7)
        return values.astype(dtype or self.pick(*FLOATS))

    def parameter_shape(self):
        if self.kind in ("layer", "rms"):
            return tuple(n if axis in self.axes else 1 for axis, n in enumerate(self.shape))
        return self.shape[1:] if self.kind == "batch_per_activation" else (self.channels,)

    def scale_shape(self):
        per_sample = self.kind in ("group", "instance") and self.chance()
        return self.shape[:per_sample] + self.parameter_shape()

    def statistic_shape(self):
        if self.kind in ("layer", "rms"):
            return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.shape))
        shapes = {"group": (self.shape[0], 2), "instance": (self.shape[0], self.channels)}
        return shapes.get(self.kind, self.parameter_shape())

    def shards(self):
        rows = math.prod(self.statistic_shape())
        counts = np.full((rows, 1), math.prod(self.shape) // rows)
        return [np.hstack([counts, self.values((rows, 2), np.float64, True)]) for _ in "ab"]

    def input(self, name):
        """A new operand needs a line here."""
        some_axes = tuple(self.pick(n, n, 1) for n in self.shape)
        return {
            **dict.fromkeys(
                ("x", "dy", "residual", "dsum", "saved_y"),
                lambda: self.values(self.shape, self.dtype),
            ),
            **dict.fromkeys(("scale", "bias"), lambda: self.values(self.scale_shape())),
            **dict.fromkeys(
                RUNNING, lambda: self.values(self.parameter_shape(), self.wide(), True)
            ),
            **dict.fromkeys(SAVED, lambda: self.values(self.statistic_shape(), self.wide(), True)),
            **dict.fromkeys(SHARDS, self.shards),
            "addend": lambda: self.values(some_axes, self.dtype),
            "lengths": lambda: self.random.integers(
                0, self.shape[2 - self.last] + 1, self.shape[0]
            ),
        }[name]()

    def wide(self):
        return np.float64 if self.dtype == np.float64 else np.float32

    def names(self, is_input):
        here = (one for one in TABLE if (one.method, one.kind) == (self.method, self.kind))
        return [one.name for one in here if one.is_input == is_input]

    def inputs(self):
        names = self.names(is_input=True)
        # These come together or not at all, and a call has one source of statistics at most.
        statistics = self.pick(RUNNING, SAVED, (*SAVED, "gradient_sums"), SHARDS, ())
        if self.method == "ComputeGradientSums":
            statistics = self.pick(SAVED, SHARDS)
        optional = set(names) - {"x", "dy", *RUNNING, *SAVED, *SHARDS}
        chosen = {"x", "dy", *statistics, *(name for name in sorted(optional) if self.chance())}
        chosen -= {self.pick("residual", "saved_y")}
        if self.kind != "batch" and (
            "shard" in self.names(False) or chosen & set(SHARDS) & set(names)
        ):
            chosen -= {"lengths"}
        return {name: self.input(name) for name in names if name in chosen}

    def norm(self, inputs):
        activation = self.pick(*("relu", "relu6") if "saved_y" in inputs else ACTIVATIONS)
        tracks, takes_dtype = "running_mean" in inputs, self.method in ("Forward", "Backward")
        dtype = self.pick(
            None, None, "float32", "bfloat16", "int8" if self.method == "Forward" else None
        )
        fields = {
            "kind": self.kind,
            "layout": "channels_last" if self.last else None,
            "groups": 2 if self.kind == "group" else None,
            "axes": self.axes if self.kind in ("layer", "rms") else None,
            "epsilon": self.pick(None, 0.125),
            "mode": self.pick("training", "inference") if tracks else None,
            "momentum": self.pick(None, 0.0, 0.75),
            "biased_running_variance": self.pick(None, True) if tracks else None,
            "activation": activation,
            "activation_alpha": self.pick(None, 0.25) if activation == "leaky_relu" else None,
            "output_dtype": dtype if takes_dtype else None,
            "output_quant_scale": 0.0625 if dtype == "int8" else None,
            "scale_offset": self.pick(None, 1.0) if "scale" in inputs else None,
        }
        return {field.name: fields[field.name] for field in dataclasses.fields(normd.Norm)}

    def outputs(self, inputs, mode):
        if self.method not in ("Forward", "Backward"):
            return []
        needs = {
            "sum": "addend",
            "daddend": "addend",
            "dscale": "scale",
            "dbias": "bias",
            "dresidual": "residual",
        }
        names = [name for name in self.names(is_input=False) if needs.get(name, "x") in inputs]
        return [name for name in names if name not in RUNNING or mode == "training"]

    def spoil(self, inputs, norm):
        if "lengths" in inputs:
            inputs["lengths"][-1] = 1 << 20
        elif "moments" in inputs:
            inputs["moments"] = [inputs["moments"][0] * [0, 1, 1]]
        elif "scale" in inputs:
            inputs["scale"] = self.values(7)
        else:
            norm |= self.pick({"epsilon": -1.0}, {"momentum": 2.0}, {"groups": 5})


def draw(seed, large=False):
    """One call in six is one to refuse. A large one has over 8 MiB of inputs."""
    drawing = _Drawing(seed, large)
    inputs, quant_scale = drawing.inputs(), 0
    norm = drawing.norm(inputs)
    if drawing.method == "Forward" and "addend" not in inputs and not large and drawing.chance(0.3):
        inputs["x"], quant_scale = (inputs["x"].astype(float) * 50).astype(np.int8), 0.03125
        norm["output_dtype"] = norm["output_dtype"] or "float32"
    if seed % 6 == 5:
        drawing.spoil(inputs, norm)
    outputs = drawing.outputs(inputs, norm["mode"])
    return Call(drawing.method, normd.Norm(**norm), inputs, outputs, quant_scale)
