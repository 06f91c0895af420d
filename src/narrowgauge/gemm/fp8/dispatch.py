"""Runs the FP8 products on real tensors. Checks and launch decisions are made once for each kind of call."""

from collections.abc import Sequence

import torch

from ...formats.fp8_tensor import FP8Tensor, is_sealed
from ...runtime.plans import Plan, Plans, kinds
from ..epilogue import Epilogue
from . import checks, reference
from .checks import Optional, Splits


def _needs_kernel(a: FP8Tensor, b: FP8Tensor) -> bool:
    return a.data.is_cuda and a.data.numel() > 0 and b.data.numel() > 0


def _plan_matmul(a: FP8Tensor, b: FP8Tensor, dtype: torch.dtype, accumulate: bool, out: Optional) -> Plan:
    checks.check_matmul(a, b, dtype, accumulate, out)
    if not _needs_kernel(a, b):
        return lambda a, b, out: reference.matmul(a, b, out_dtype=dtype, accumulate=accumulate, out=out)
    from .cuda import Product  # Triton is slow to import, and only Linux has it

    shape = checks.matmul_shape(a.shape, b.shape)
    product = Product(a, b, shape, dtype, Epilogue(), residual=out if accumulate else None, out=out)
    return lambda a, b, out: product(a.data, a.scales, b.data, b.scales, None, None, out if accumulate else None, out)


def _plan_grouped(
    a: FP8Tensor, b: FP8Tensor, counts: Optional, dtype: torch.dtype, zero_unused: bool, out: Optional
) -> Plan:
    """Without `counts`, the plan takes a list."""
    checks.check_grouped(a, b, counts, dtype, zero_unused, out)
    shape = *a.shape[:-1], b.shape[1]
    if a.data.is_meta or not a.data.numel() or not b.data.numel():
        return lambda a, b, _, out: a.data.new_zeros(shape, dtype=dtype) if out is None else out.zero_()
    if not a.data.is_cuda:
        return lambda a, b, splits, out: reference.grouped_matmul(
            a, b, splits, out_dtype=dtype, zero_unused=zero_unused, out=out
        )
    from .cuda import Product

    like = torch.empty(b.shape[0], dtype=torch.int32, device="meta") if counts is None else counts
    product = Product(a, b, shape, dtype, Epilogue(), counts=like, zero_unused=zero_unused, out=out)
    return lambda a, b, splits, out: product(a.data, a.scales, b.data, b.scales, splits, None, None, out)


_matmul_plans, _grouped_plans = Plans(_plan_matmul), Plans(_plan_grouped)


def matmul(a: FP8Tensor, b: FP8Tensor, dtype: torch.dtype, accumulate: bool, out: Optional) -> torch.Tensor:
    key = a.kind, b.kind, dtype, accumulate, out if out is None else kinds((out,))
    return _matmul_plans.find(key, a, b, dtype, accumulate, out)(a, b, out)


def grouped_matmul(
    a: FP8Tensor, b: FP8Tensor, splits: Splits, dtype: torch.dtype, zero_unused: bool, out: Optional
) -> torch.Tensor:
    counts = splits if isinstance(splits, torch.Tensor) else None
    key = a.kind, b.kind, dtype, zero_unused, kinds((counts, out))
    plan = _grouped_plans.find(key, a, b, counts, dtype, zero_unused, out)
    return plan(a, b, checks.check_counts(splits, a, b) if counts is None else counts, out)


def unflatten(tensors: Sequence[torch.Tensor], traits: Sequence[int]) -> FP8Tensor:
    """The reverse of `flatten`."""
    prepared = bool(traits[2]) and all(map(is_sealed, tensors))
    return FP8Tensor.unchecked(tensors[0], tensors[1], (traits[0] or None, traits[1] or None), prepared)


def flatten(tensor: FP8Tensor) -> tuple[list[torch.Tensor], list[int]]:
    """As a custom op takes it."""
    return [tensor.data, tensor.scales], [tensor.block[0] or 0, tensor.block[1] or 0, int(tensor.prepared)]
