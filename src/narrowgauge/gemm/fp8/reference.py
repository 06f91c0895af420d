"""The PyTorch forms of `matmul` and `grouped_matmul`."""

import torch

from ...formats.fp8_tensor import FP8Tensor
from ..plain import product
from . import checks
from .checks import Optional, Splits


def matmul(
    a: FP8Tensor, b: FP8Tensor, *, out_dtype: torch.dtype | None = None, accumulate: bool = False, out: Optional = None
) -> torch.Tensor:
    """`narrowgauge.matmul` on the dense fp32 operands, on any device."""
    checks.check_kinds(a, b, out)
    dtype = checks.result_dtype(out_dtype, out)
    checks.check_matmul(a, b, dtype, accumulate, out)
    sums = product(a.dequantize(), b.dequantize())
    return sums.to(dtype) if out is None else out.copy_(sums + out if accumulate else sums)


def grouped_matmul(
    a: FP8Tensor, b: FP8Tensor, splits: Splits, *, out_dtype: torch.dtype | None = None, zero_unused: bool = True,
    out: Optional = None,
) -> torch.Tensor:  # fmt: skip
    """`narrowgauge.grouped_matmul` on the dense fp32 operands, on any device. It waits for the splits."""
    checks.check_kinds(a, b, out)
    dtype = checks.result_dtype(out_dtype, out)
    checks.check_grouped(a, b, splits if isinstance(splits, torch.Tensor) else None, dtype, zero_unused, out)
    counts = splits.tolist() if isinstance(splits, torch.Tensor) else checks.check_counts(splits, a, b)
    rows, start = a.dequantize(), 0
    result = rows.new_empty((*a.shape[:-1], b.shape[1]), dtype=dtype) if out is None else out
    if zero_unused:
        result.zero_()
    for group, count in enumerate(counts):
        if count > 0:
            own = slice(start, start + count) if rows.ndim == 2 else (group, slice(count))
            result[own] = product(rows[own], b[group].dequantize())
            start += count
    return result
