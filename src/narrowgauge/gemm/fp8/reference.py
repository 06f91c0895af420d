"""The PyTorch forms of `matmul` and `grouped_matmul`."""

import torch

from ...formats.fp8_tensor import FP8Tensor
from ...formats.split_tensor import SplitTensor
from ...formats.splits import Splits, bounded, check_list, spans
from ..plain import product
from . import checks
from .checks import Optional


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
    a: FP8Tensor | SplitTensor, b: FP8Tensor, splits: Splits | None = None, *, out_dtype: torch.dtype | None = None,
    zero_unused: bool = True, out: Optional = None,
) -> torch.Tensor:  # fmt: skip
    """`narrowgauge.grouped_matmul` on the dense fp32 operands, on any device. It waits for the splits."""
    a, splits = checks.unpacked(a, b, splits)
    checks.check_kinds(a, b, out)
    dtype = checks.result_dtype(out_dtype, out)
    checks.check_grouped(a, b, splits if isinstance(splits, torch.Tensor) else None, dtype, zero_unused, out)
    checked = splits if isinstance(splits, torch.Tensor) else check_list(splits, b.shape[0], a.shape)
    return grouped_product(a, b, checked, dtype, zero_unused, out, None)


def grouped_product(
    a: FP8Tensor, b: FP8Tensor, splits: Splits, dtype: torch.dtype, zero_unused: bool, out: Optional, bias: Optional
) -> torch.Tensor:
    rows, counts = a.dequantize(), bounded(splits, a.shape)
    result = rows.new_empty((*a.shape[:-1], b.shape[1]), dtype=dtype) if out is None else out
    if zero_unused:
        result.zero_()
    for group, own in enumerate(spans(counts, rows.ndim == 2)):
        if counts[group]:
            sums = product(rows[own], b[group].dequantize())
            result[own] = sums if bias is None else sums + bias[group]
    return result


def weight_gradient(
    dy: SplitTensor, x: SplitTensor, *, out_dtype: torch.dtype | None = None, accumulate: bool = False,
    out: Optional = None,
) -> torch.Tensor:  # fmt: skip
    """`narrowgauge.weight_gradient` on the dense fp32 operands, on any device. It waits for the splits."""
    a, b, dtype = checks.column_copies(dy, x, out_dtype, accumulate, out)
    result = a.data.new_empty((len(x), a.shape[0], b.shape[0]), dtype=dtype) if out is None else out
    if a.data.is_meta or not a.data.numel() or not b.data.numel():  # and so without waiting
        return result if accumulate else result.zero_()
    counts = x.splits.tolist()
    for expert in range(len(counts)):
        sums = product(*(side.part(True, expert, counts).dequantize() for side in (dy, x)))
        result[expert] = sums + result[expert] if accumulate else sums
    return result
