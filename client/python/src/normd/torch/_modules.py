"""Each module is its torch.nn twin with another forward, so it has the same state_dict.

A model that was saved whole names these classes by this module, so they must stay here.
"""

from typing import Any

import torch
from torch import nn

from .._client import Client
from .._local import Local
from . import _layers, _saved
from ._eager.entry import entry_of
from ._operator.settings import Lengths

_run_outside_the_graph = torch.compiler.disable(_layers.run)


class _Twin:
    #: None is the default client.
    client: Client | Local | None = None
    _layer_recipe: Any

    def __init_subclass__(cls) -> None:
        cls._layer_recipe = _layers.torch_recipe(cls)

    def __init__(self, *args: Any, client: Client | Local | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.client = client

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        if state.get("_accelerated"):
            self.__class__ = ORIGINALS.get(type(self), type(self))
            _saved.load_norm(self, state)
        else:
            nn.Module.__setstate__(self, _saved.without_old_attributes(state))

    def _forward(self, x: torch.Tensor, lengths: Lengths = None) -> torch.Tensor:
        exchanges = torch.compiler.is_dynamo_compiling() and _layers.group_of(self) is not None
        run = _run_outside_the_graph if exchanges else _layers.run
        y = run(
            self, self._layer_recipe, "" if self.client is None else self.client._key, x, lengths
        )
        return super().forward(x) if y is None else y  # type: ignore[misc]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._forward(input)


class _PaddedTwin(_Twin):
    def forward(self, input: torch.Tensor, lengths: Lengths = None) -> torch.Tensor:
        """`lengths` says how much of each sample's first spatial axis is not padding."""
        return self._forward(input, lengths)


class BatchNorm1d(_PaddedTwin, nn.BatchNorm1d):
    pass


class BatchNorm2d(_PaddedTwin, nn.BatchNorm2d):
    pass


class BatchNorm3d(_PaddedTwin, nn.BatchNorm3d):
    pass


class SyncBatchNorm(_PaddedTwin, nn.SyncBatchNorm):
    """Ranks may use different servers, and have different sizes.

    It also runs on the CPU, but DistributedDataParallel accepts it only on a GPU.
    """

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> Any:
        """As torch.nn's, but gives our layers. Those that ran on normd keep their clients."""
        before = dict(module.named_modules(remove_duplicate=False))
        result = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for name, layer in result.named_modules():
            if type(layer) is nn.SyncBatchNorm:
                layer.__class__ = cls
                entry = entry_of(before[name])
                client = entry.options.client if entry else vars(before[name]).get("client")
                vars(layer)["client"] = client
        return result


class InstanceNorm1d(_PaddedTwin, nn.InstanceNorm1d):
    pass


class InstanceNorm2d(_PaddedTwin, nn.InstanceNorm2d):
    pass


class InstanceNorm3d(_PaddedTwin, nn.InstanceNorm3d):
    pass


class GroupNorm(_PaddedTwin, nn.GroupNorm):
    pass


class LayerNorm(_Twin, nn.LayerNorm):
    pass


class RMSNorm(_Twin, nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._forward(x)


#: torch.nn's class for each of ours, and ours for each of those.
ORIGINALS: dict[type, type] = {
    ours: ours.__bases__[-1] for ours in (*_PaddedTwin.__subclasses__(), LayerNorm, RMSNorm)
}
TWINS = {theirs: ours for ours, theirs in ORIGINALS.items()}
