"""Each module is its torch.nn twin with another forward, so it has the same state_dict.

A model that was saved whole names these classes by this module, so they must stay here.
"""

from typing import Any

import torch
from torch import nn

from .._client import Client
from .._local import Local
from . import _layer
from ._operator.settings import Lengths

#: What `convert` and `accelerate` add to a layer.
OWN_ATTRIBUTES = ("client", "_accelerated", "_keep_dtype", "_recipe")


class _Twin(_layer.Layer):
    def __init__(self, *args: Any, client: Client | Local | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.client = client

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._forward(input)


class _PaddedTwin(_Twin):
    def forward(self, input: torch.Tensor, lengths: Lengths = None) -> torch.Tensor:
        """`lengths` says how much of each sample's first spatial axis is not padding."""
        return self._forward(input) if lengths is None else self._forward_padded(input, lengths)


class BatchNorm1d(_PaddedTwin, _layer.BatchLayer, nn.BatchNorm1d):
    pass


class BatchNorm2d(_PaddedTwin, _layer.BatchLayer, nn.BatchNorm2d):
    pass


class BatchNorm3d(_PaddedTwin, _layer.BatchLayer, nn.BatchNorm3d):
    pass


class SyncBatchNorm(_PaddedTwin, _layer.SyncBatchLayer, nn.SyncBatchNorm):
    """Ranks may use different servers, and have different sizes.

    It also runs on the CPU, but DistributedDataParallel accepts it only on a GPU.
    """

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> Any:
        """As torch.nn's, but gives our layers. Those that were ours keep their clients."""
        before = dict(module.named_modules(remove_duplicate=False))
        result = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for name, layer in result.named_modules():
            if type(layer) is nn.SyncBatchNorm:
                layer.__class__ = cls
                old = vars(before[name])
                vars(layer).update({key: old[key] for key in OWN_ATTRIBUTES if key in old})
        return result


class InstanceNorm1d(_PaddedTwin, _layer.InstanceLayer, nn.InstanceNorm1d):
    pass


class InstanceNorm2d(_PaddedTwin, _layer.InstanceLayer, nn.InstanceNorm2d):
    pass


class InstanceNorm3d(_PaddedTwin, _layer.InstanceLayer, nn.InstanceNorm3d):
    pass


class GroupNorm(_PaddedTwin, _layer.GroupLayer, nn.GroupNorm):
    pass


class LayerNorm(_Twin, _layer.LayerNormLayer, nn.LayerNorm):
    pass


class RMSNorm(_Twin, _layer.RmsLayer, nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._forward(x)


#: Our class for each of torch.nn's.
TWINS: dict[type, type] = {
    ours.__bases__[-1]: ours for ours in (*_PaddedTwin.__subclasses__(), LayerNorm, RMSNorm)
}
