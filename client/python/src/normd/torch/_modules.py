"""Each module is its torch.nn twin with another forward, so it has the same state_dict."""

from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._calls import Norm
from .._client import Client, default_client
from .._operations import last_axes, rms_epsilon
from ._function import Layer, Normalize

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class _Remote:
    #: None is the default client.
    client: Client | None = None

    def __init__(self, *args: Any, client: Client | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.client = client

    def _normalize(self: Any, x: torch.Tensor, norm: Norm, *rest: Any) -> torch.Tensor:
        layer = Layer(self.client or default_client(), norm, *rest)
        y: torch.Tensor = Normalize.apply(x, self.weight, getattr(self, "bias", None), layer)
        return y


class _BatchNorm(_Remote):
    def _process_group(self) -> dist.ProcessGroup | None:
        return None

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        self._check_input_dim(input)
        momentum = self.momentum or 0.0
        tracks = self.track_running_stats and self.num_batches_tracked is not None
        if self.training and tracks and self.momentum is None:
            momentum = 1 / (int(self.num_batches_tracked) + 1)
        running = (
            (self.running_mean, self.running_var)
            if not self.training or self.track_running_stats
            else (None, None)
        )
        training = self.training or self.running_mean is None
        norm = Norm(
            "batch",
            epsilon=self.eps,
            momentum=momentum,
            mode="training" if training else "inference",
        )
        y: torch.Tensor = self._normalize(input, norm, *running, self._process_group())
        if self.training and tracks:
            self.num_batches_tracked.add_(1)
        return y


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    pass


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    pass


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    pass


class SyncBatchNorm(_BatchNorm, nn.SyncBatchNorm):
    """Ranks may use different servers, have different sizes, and be on the CPU."""

    def _process_group(self) -> dist.ProcessGroup | None:
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return None
        return self.process_group or dist.group.WORLD


class _InstanceNorm(_Remote):
    def _apply_instance_norm(self: Any, input: torch.Tensor) -> torch.Tensor:
        own = self.training or not self.track_running_stats
        mode: Literal["training", "inference"] = "training" if own else "inference"
        norm = Norm("instance", epsilon=self.eps, momentum=self.momentum or 0.0, mode=mode)
        y: torch.Tensor = self._normalize(input, norm, self.running_mean, self.running_var)
        return y


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    pass


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    pass


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    pass


class GroupNorm(_Remote, nn.GroupNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._normalize(input, Norm("group", groups=self.num_groups, epsilon=self.eps))


class LayerNorm(_Remote, nn.LayerNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        axes = last_axes(input.shape, self.normalized_shape)
        return self._normalize(input, Norm("layer", axes=axes, epsilon=self.eps))


class RMSNorm(_Remote, nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        epsilon = rms_epsilon(self.eps, x.dtype == torch.float64)
        return self._normalize(
            x, Norm("rms", axes=last_axes(x.shape, self.normalized_shape), epsilon=epsilon)
        )


_TWINS = {
    ours.__bases__[1]: ours
    for ours in (
        BatchNorm1d,
        BatchNorm2d,
        BatchNorm3d,
        SyncBatchNorm,
        InstanceNorm1d,
        InstanceNorm2d,
        InstanceNorm3d,
        GroupNorm,
        LayerNorm,
        RMSNorm,
    )
}


def convert(model: ModuleT, client: Client | None = None) -> ModuleT:
    """Has the model's norm layers run on normd, in place and with the same parameters.

    Subclasses of torch.nn's layers are left alone, since their forward may do more.
    """
    for module in model.modules():
        if type(module) in _TWINS:
            module.__class__ = _TWINS[type(module)]
            module.__dict__["client"] = client
    return model
