"""torch.nn's norm layers, on a normd server or in this process. docs/pytorch.md is their manual."""

from . import _requirements, _saved, functional  # noqa: F401
from ._conversion import Report, accelerate, convert, restore
from ._modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
    SyncBatchNorm,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "Report",
    "SyncBatchNorm",
    "accelerate",
    "convert",
    "functional",
    "restore",
]
