"""normd's kernels on raw addresses. Use them through the normd package, as normd.Local."""

from ._native import allocate, call, copy, export, operands, plan, take_tensors_of, version, wait

__all__ = [
    "allocate",
    "call",
    "copy",
    "export",
    "operands",
    "plan",
    "take_tensors_of",
    "version",
    "wait",
]
