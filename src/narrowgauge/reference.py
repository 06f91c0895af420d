"""The PyTorch form of each op: short, exact and slow."""

from .attention.reference import append, apply_rope, attention, merge_attention
from .gemm.fp8.reference import grouped_matmul, matmul
from .gemm.reference import linear
from .quantize.fp8.reference import quantize_fp8
from .quantize.weights import quantize_weight

__all__ = [
    "append",
    "apply_rope",
    "attention",
    "grouped_matmul",
    "linear",
    "matmul",
    "merge_attention",
    "quantize_fp8",
    "quantize_weight",
]
