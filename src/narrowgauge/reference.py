"""The PyTorch form of each op: short, exact and slow."""

from .attention.reference import append, apply_rope, attention, merge_attention
from .gemm.reference import linear
from .quantize.weights import quantize_weight

__all__ = ["append", "apply_rope", "attention", "linear", "merge_attention", "quantize_weight"]
