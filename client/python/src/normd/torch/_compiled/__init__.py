"""The back end of `torch.compile(model, backend="normd")`."""

import logging
from typing import Any

import torch
import torch._inductor
from torch import fx

from ..._kernels import kernels
from .launching import with_direct_launches
from .rewriting import rewrite

_LOG = logging.getLogger("normd.torch")


def backend(
    module: fx.GraphModule,
    inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Puts normd's operator in the place of the norms that it runs faster, and calls Inductor."""
    # A missing package must not wait for the first step to show.
    kernels()
    settings = torch._inductor.list_mode_options(mode) if mode else {}
    settings |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    # A checkpoint, for one, is a graph inside the graph.
    graphs = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    for part in graphs:
        for outcome in rewrite(part.graph):
            _LOG.info("normd: %s", outcome)
        part.recompile()
    if any(
        node.target is torch.ops.normd.forward.default
        for part in graphs
        for node in part.graph.nodes
    ):
        settings = with_direct_launches(settings)
    return torch._inductor.compile(module, inputs, settings)
