"""normd's kernels on raw addresses. Use them through the normd package, as normd.Local."""

from ._native import allocate, describe, export, plan, run, wait

__all__ = ["allocate", "describe", "export", "plan", "run", "wait"]
