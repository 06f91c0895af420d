"""`matmul`, `grouped_matmul` and `weight_gradient`."""

import torch

from ...formats.fp8_tensor import FP8Tensor
from ...formats.split_tensor import SplitTensor
from ...formats.splits import Splits
from ...runtime.tracing import needs_dispatcher
from . import checks, dispatch, ops
from .checks import Optional
from .dispatch import flatten


def matmul(
    a: FP8Tensor, b: FP8Tensor, *, out_dtype: torch.dtype | None = None, accumulate: bool = False, out: Optional = None
) -> torch.Tensor:
    """a @ b.mT, with partial sums promoted to fp32 every 128 columns.

    Args:
        a: `[M, K]` or `[batch, M, K]`.
        b: `[N, K]` or `[batch, N, K]`.
        out_dtype: bf16, fp16 or fp32. The default is that of `out`, or else bf16.
        accumulate: Add the product to what `out` holds.
        out: Where to put the result.
    """
    checks.check_kinds(a, b, out)
    dtype = checks.result_dtype(out_dtype, out)
    if not needs_dispatcher(a.data, b.data, out):
        return dispatch.matmul(a, b, dtype, accumulate, out)
    checks.check_matmul(a, b, dtype, accumulate, out)
    if out is not None and accumulate:
        ops.add_matmul(*flatten(a), *flatten(b), out)
        return out
    result = ops.matmul(*flatten(a), *flatten(b), dtype)
    return result if out is None else out.copy_(result)


def grouped_matmul(
    a: FP8Tensor | SplitTensor, b: FP8Tensor, splits: Splits | None = None, *, out_dtype: torch.dtype | None = None,
    zero_unused: bool = True, out: Optional = None,
) -> torch.Tensor:  # fmt: skip
    """Each group's rows of `a` times its own `b[group].T`, in one launch.

    Args:
        a: `[rows, K]` sorted by group and unpadded, or `[groups, capacity, K]`. A `SplitTensor` has its own splits.
        b: `[groups, N, K]`.
        splits: Each group's row count: a list, or an integer tensor on the device, which the host never reads.
        out_dtype: As for `matmul`.
        zero_unused: Rows past the counts come out zero. With False they may hold anything, which saves writing them.
        out: Where to put the result.
    """
    a, splits = checks.unpacked(a, b, splits)
    checks.check_kinds(a, b, out)
    dtype, counts = checks.result_dtype(out_dtype, out), splits if isinstance(splits, torch.Tensor) else None
    if not needs_dispatcher(a.data, b.data, counts, out):
        return dispatch.grouped_matmul(a, b, splits, dtype, zero_unused, out)
    checks.check_grouped(a, b, counts, dtype, zero_unused, out)
    result = ops.grouped_matmul(*flatten(a), *flatten(b), counts, list(splits) if counts is None else [], dtype)
    return result if out is None else out.copy_(result)


def weight_gradient(
    dy: SplitTensor, x: SplitTensor, *, out_dtype: torch.dtype | None = None, accumulate: bool = False,
    out: Optional = None,
) -> torch.Tensor:  # fmt: skip
    """dy[expert].T @ x[expert] for each expert, `[experts, out, in]`, from their column-wise copies, in one launch.

    Args:
        dy: `[rows, out]`, from `split_quantize`.
        x: `[rows, in]`, with the same splits.
        out_dtype: As for `matmul`.
        accumulate: Add the products to what `out` holds.
        out: Where to put the result.
    """
    a, b, dtype = checks.column_copies(dy, x, out_dtype, accumulate, out)
    if not needs_dispatcher(a.data, b.data, out):
        return dispatch.weight_gradient(dy, x, dtype, accumulate, out)
    result = a.data.new_empty((len(x), a.shape[0], b.shape[0]), dtype=dtype) if out is None else out
    sizes = [x.shape[0], dy.shape[1], x.shape[1]]
    ops.weight_gradient(dy.memory[1], dy.layout.dtype, x.memory[1], x.layout.dtype, sizes, accumulate, result)
    return result
