"""Runs the FP8 products on real tensors. Checks and launch decisions are made once for each kind of call."""

from collections.abc import Sequence

import torch

from ...formats.fp8_tensor import FP8Tensor, is_sealed
from ...formats.split_tensor import SplitTensor
from ...formats.splits import Splits, check_list
from ...runtime import card as cards
from ...runtime.plans import Plan, Plans, kinds
from ..epilogue import Epilogue
from . import checks, reference
from .checks import Optional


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
    a: FP8Tensor, b: FP8Tensor, counts: Optional, dtype: torch.dtype, zero_unused: bool, out: Optional, bias: Optional
) -> Plan:
    """Without `counts`, the plan takes a list. A `bias` has a row for each group."""
    checks.check_grouped(a, b, counts, dtype, zero_unused, out)
    shape = *a.shape[:-1], b.shape[1]
    if a.data.is_meta or not a.data.numel() or not b.data.numel():
        return lambda a, b, _, out, bias: a.data.new_zeros(shape, dtype=dtype) if out is None else out.zero_()
    if not a.data.is_cuda:
        return lambda a, b, splits, out, bias: reference.grouped_product(a, b, splits, dtype, zero_unused, out, bias)
    from .cuda import Product

    like = torch.empty(b.shape[0], dtype=torch.int32, device="meta") if counts is None else counts
    product = Product(a, b, shape, dtype, Epilogue(), counts=like, zero_unused=zero_unused, bias=bias, out=out)
    return lambda a, b, splits, out, bias: product(a.data, a.scales, b.data, b.scales, splits, bias, None, out)


def _plan_gradient(
    dy: SplitTensor, x: SplitTensor, dtype: torch.dtype, accumulate: bool, out: Optional, makes_room: bool
) -> Plan:
    a, b, _ = checks.column_copies(dy, x, dtype, accumulate, out)
    if not _needs_kernel(a, b) or not len(x) or not cards.card(a.device.index).hopper:
        return lambda dy, x, out: reference.weight_gradient(dy, x, out_dtype=dtype, accumulate=accumulate, out=out)
    from .cuda import Product

    shape, residual = (len(x), a.shape[0], b.shape[0]), out if accumulate else None
    product = Product(
        a, b, shape, dtype, Epilogue(), counts=x.splits, depth=x.shape[0], makes_room=makes_room, residual=residual,
        out=out,
    )  # fmt: skip

    def run(dy: SplitTensor, x: SplitTensor, out: Optional) -> torch.Tensor:
        a, b = dy.whole(True), x.whole(True)
        return product(a.data, a.scales, b.data, b.scales, x.splits, None, out if accumulate else None, out)

    return run


_matmul_plans, _grouped_plans, _gradient_plans = Plans(_plan_matmul), Plans(_plan_grouped), Plans(_plan_gradient)


def matmul(a: FP8Tensor, b: FP8Tensor, dtype: torch.dtype, accumulate: bool, out: Optional) -> torch.Tensor:
    key = a.kind, b.kind, dtype, accumulate, out if out is None else kinds((out,))
    return _matmul_plans.find(key, a, b, dtype, accumulate, out)(a, b, out)


def grouped_matmul(
    a: FP8Tensor,
    b: FP8Tensor,
    splits: Splits,
    dtype: torch.dtype,
    zero_unused: bool,
    out: Optional,
    bias: Optional = None,
) -> torch.Tensor:
    counts = splits if isinstance(splits, torch.Tensor) else None
    key = a.kind, b.kind, dtype, zero_unused, kinds((counts, out, bias))
    plan = _grouped_plans.find(key, a, b, counts, dtype, zero_unused, out, bias)
    return plan(a, b, check_list(splits, b.shape[0], a.shape) if counts is None else counts, out, bias)


def weight_gradient(
    dy: SplitTensor, x: SplitTensor, dtype: torch.dtype, accumulate: bool, out: Optional, makes_room: bool = False
) -> torch.Tensor:
    key = dy.layout, x.layout, dtype, accumulate, makes_room, kinds((dy.memory[1], x.memory[1], out))
    return _gradient_plans.find(key, dy, x, dtype, accumulate, out, makes_room)(dy, x, out)


def unflatten(tensors: Sequence[torch.Tensor], traits: Sequence[int]) -> FP8Tensor:
    """The reverse of `flatten`."""
    prepared = bool(traits[2]) and all(map(is_sealed, tensors))
    return FP8Tensor.unchecked(tensors[0], tensors[1], (traits[0] or None, traits[1] or None), prepared)


def flatten(tensor: FP8Tensor) -> tuple[list[torch.Tensor], list[int]]:
    """As a custom op takes it."""
    return [tensor.data, tensor.scales], [tensor.block[0] or 0, tensor.block[1] or 0, int(tensor.prepared)]
