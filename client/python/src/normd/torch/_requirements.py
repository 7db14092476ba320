"""This is imported first, so that an old PyTorch gets an error which names the cause."""

import torch

OLDEST = "2.11"

if torch.__version__ < tuple(map(int, OLDEST.split("."))):  # type: ignore[operator]
    raise ImportError(f"normd.torch needs PyTorch {OLDEST} or later; this is {torch.__version__}")
