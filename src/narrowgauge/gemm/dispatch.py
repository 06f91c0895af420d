"""Runs `linear` on real tensors. Checks and launch decisions are made once for each kind of call."""

from collections.abc import Callable
from typing import Any

import torch

from ..formats.int_weight import IntWeight
from . import cpu
from .checks import check_linear
from .epilogue import Epilogue

Optional = torch.Tensor | None
MOST_PLANS = 8192
_plans: dict[tuple[Any, ...], Callable[..., torch.Tensor]] = {}


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15


def run(
    x: torch.Tensor,
    weight: IntWeight,
    bias: Optional,
    residual: Optional,
    out: Optional,
    options: tuple[Any, ...],
    dtype: torch.dtype,
) -> torch.Tensor:
    """`options` are the fields of `Epilogue`."""
    key = (
        _kind(x),
        weight.kind,
        None if bias is None else _kind(bias),
        None if residual is None else _kind(residual),
        None if out is None else _kind(out),
        options,
        dtype,
    )
    try:
        plan = _plans[key]
    except (KeyError, TypeError):  # an option that cannot be hashed is a wrong one
        plan = None
    if plan is None:
        epilogue = Epilogue(*options)
        check_linear(x, weight, bias, residual, out, epilogue)
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        if x.is_cuda:
            from .cuda import Plan  # Triton is slow to import, and only Linux has it

            plan = Plan(x, weight, bias, residual, out, epilogue, dtype)
        else:
            plan = cpu.plan(x, weight, bias, residual, epilogue, dtype)
        _plans[key] = plan
    return plan(x, weight, bias, residual, out)


def input_gradient(upstream: torch.Tensor, weight: IntWeight) -> torch.Tensor:
    """upstream @ weight."""
    rows = upstream.reshape(-1, upstream.shape[-1])
    if upstream.is_cuda:
        from . import cuda

        result = cuda.input_gradient(rows, weight)
    else:
        sums = rows.new_empty(len(rows), weight.shape[-1], dtype=torch.float32)
        result = torch.mm(rows.float(), weight.dequantize(), out=sums).to(rows.dtype)  # out= keeps autocast away
    return result.view(*upstream.shape[:-1], weight.shape[-1])
