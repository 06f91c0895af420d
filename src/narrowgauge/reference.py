"""The PyTorch form of each op: short, exact and slow."""

from .attention.reference import append, apply_rope, attention, merge_attention
from .gemm.fp8.reference import grouped_matmul, matmul, weight_gradient
from .gemm.reference import linear
from .moe.reference import combine, moe, permute
from .quantize.fp8.reference import quantize_fp8
from .quantize.split.reference import split_quantize
from .quantize.weights import quantize_weight

__all__ = [
    "append",
    "apply_rope",
    "attention",
    "combine",
    "grouped_matmul",
    "linear",
    "matmul",
    "merge_attention",
    "moe",
    "permute",
    "quantize_fp8",
    "quantize_weight",
    "split_quantize",
    "weight_gradient",
]
