"""Lists what users' programs can depend on. As a script, it records a release's baseline."""

import inspect
import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import normd
import normd.torch
import numpy as np
import timm
import torch
import torchvision
import transformers
import yaml
from conftest import BUILD, ROOT, output_of, start_server


def flags():
    """Such as `normctl bench --json`."""
    listed = output_of(BUILD / "bin/normctl", "--help").partition("ubcommands:")[2]
    commands = [["normctl", name] for name in re.findall(r"^  ([\w-]+)", listed, re.M)]
    found = set()
    for program, *words in [["normd"], ["normctl"], *commands]:
        page = output_of(BUILD / "bin" / program, *words, "--help")
        for names in re.findall(r"^  (-[\w,-]+)", page, re.M):
            found |= {" ".join([program, *words, name]) for name in names.split(",")}
    return sorted(found)


def metrics(server):
    """Each series' type and label names, and the values of the labels that the server fixes."""
    with normd.Client(server.address) as client:
        client.layer_norm(np.ones(4), 4)
    page = urllib.request.urlopen(f"http://{server.metrics}/metrics").read().decode()
    found = set(re.findall(r"^# TYPE ((?:normd|process)_.*)", page, re.M))
    for name, text in re.findall(r"^((?:normd|process)_\w+)(?:\{(.*)\})? ", page, re.M):
        labels = dict(re.findall(r'(\w+)="(.*?)"', text))
        found.add(f"{name}{{{','.join(sorted(labels))}}}")
        found |= {f"{name} {key}={labels[key]}" for key in labels.keys() - {"device", "le"}}
    return sorted(found)


def chart_values():
    def paths(tree, prefix):
        for key, value in tree.items():
            yield prefix + key
            if isinstance(value, dict):
                yield from paths(value, f"{prefix}{key}.")

    return sorted(paths(yaml.safe_load((ROOT / "deploy/helm/normd/values.yaml").read_text()), ""))


def signatures():
    """Each public callable's parameters, as `name KIND` or `name KIND default`."""
    callables = {}
    for module in (normd, normd.torch, normd.torch.functional):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            callables[f"{module.__name__}.{name}"] = value
            for member, method in inspect.getmembers(value, inspect.isfunction):
                # A layer's methods are torch.nn's.
                if not member.startswith("_") and module is normd:
                    callables[f"{module.__name__}.{name}.{member}"] = method
    return {
        name: [
            f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" {p.default!r}")
            for p in inspect.signature(value).parameters.values()
        ]
        for name, value in sorted(callables.items())
    }


def converted_model():
    """Holds each class that `convert` can put in a saved model."""
    layers = [torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm(3), torch.nn.RMSNorm(3)]
    layers.append(torch.nn.SyncBatchNorm(4))
    for rank in "123":
        layers.append(getattr(torch.nn, f"BatchNorm{rank}d")(4))
        layers.append(getattr(torch.nn, f"InstanceNorm{rank}d")(4, affine=True))
    model = torch.nn.ModuleList(layers)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return normd.torch.convert(model)


def plain_model():
    """Has the norms of PyTorch and of other libraries, in a library's block and in Sequential."""
    nn, llama = torch.nn, transformers.models.llama.modeling_llama
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        torchvision.models.resnet.BasicBlock(4, 4),
        timm.layers.BatchNormAct2d(4),
        timm.layers.GroupNormAct(4, 2),
        timm.layers.LayerNorm2d(4),
        torchvision.ops.FrozenBatchNorm2d(4),
        nn.InstanceNorm2d(4, affine=True),
        llama.LlamaRMSNorm(6),
        nn.LayerNorm(6),
    )


def accelerated_model():
    model = plain_model()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    assert normd.torch.accelerate(model, channels_last=True).left == []
    return model


class Functions(torch.nn.Module):
    """Exported, it holds normd::forward."""

    def forward(self, x, weight):
        y = normd.torch.functional.group_norm(x, 2, weight, residual=x, activation="silu")
        return normd.torch.functional.rms_norm(y, 6, addend=x, return_sum=True)


def exported_program():
    program = torch.export.export(Functions(), (torch.randn(2, 4, 6), torch.randn(4)))
    # These would hold the paths of the machine that made the program.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with start_server("--device", "cpu") as started:
        names = {"flags": flags(), "metrics": metrics(started), "chart_values": chart_values()}
    text = json.dumps({**names, "signatures": signatures()}, indent=1)
    (folder / "surface.json").write_text(text + "\n")
    torch.save(converted_model(), folder / "converted.pt")
    torch.save(accelerated_model(), folder / "accelerated.pt")
    torch.export.save(exported_program(), folder / "exported.pt2")
    build = ["buf", "build", ROOT / "proto", "--exclude-source-info", "-o", folder / "proto.json"]
    subprocess.run(build, check=True)
