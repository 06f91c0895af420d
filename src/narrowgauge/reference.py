"""The PyTorch form of each op: short, exact and slow."""

from .gemm.reference import linear
from .quantize.weights import quantize_weight

__all__ = ["linear", "quantize_weight"]
