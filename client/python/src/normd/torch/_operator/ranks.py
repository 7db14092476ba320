"""The exchange of statistics among the ranks of a process group."""

import torch
import torch.distributed as dist

from ..._local import merge_shards
from .settings import Settings

_FIELDS = ("N in the input's shape", "C in the input's shape", "num_groups")
_CHECKED: set[tuple[object, ...]] = set()


def group_of(settings: Settings) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(settings.group)  # type: ignore[arg-type, attr-defined]


def _gathered(tensor: torch.Tensor, settings: Settings) -> list[torch.Tensor]:
    group, own = group_of(settings), tensor.contiguous()
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    return parts


def check_agreement(settings: Settings, x: torch.Tensor) -> None:
    """Reading the others' sizes is a wait, so over NCCL each set of sizes is checked only once."""
    own = (0 if settings.kind == "batch" else x.shape[0], x.shape[1], settings.groups)
    if (settings.group, x.device, own) in _CHECKED:
        return
    for rank, sizes in enumerate(_gathered(torch.tensor(own, device=x.device), settings)):
        for field, theirs, ours in zip(_FIELDS, sizes.tolist(), own, strict=True):
            if theirs != ours:
                raise ValueError(f"{field} is {theirs} on rank {rank}; expected this rank's {ours}")
    if x.is_cuda and "nccl" in dist.get_backend(group_of(settings)):
        _CHECKED.add((settings.group, x.device, own))


def merged(name: str, shard: torch.Tensor, settings: Settings) -> torch.Tensor:
    """Every rank merges in the same order, and so gets the same bits."""
    total: torch.Tensor = merge_shards(name, _gathered(shard, settings))
    return total
