"""Runs `linear` on real tensors. Checks and launch decisions are made once for each kind of call."""

from typing import Any

import torch

from ..formats.int_weight import IntWeight
from ..runtime.plans import Plan, Plans, kinds
from . import cpu
from .checks import check_linear
from .epilogue import Epilogue

Optional = torch.Tensor | None


def _plan(
    x: torch.Tensor,
    weight: IntWeight,
    bias: Optional,
    residual: Optional,
    out: Optional,
    options: tuple[Any, ...],
    dtype: torch.dtype,
) -> Plan:
    epilogue = Epilogue(*options)
    check_linear(x, weight, bias, residual, out, epilogue)
    if not x.is_cuda:
        return cpu.plan(x, weight, bias, residual, epilogue, dtype)
    from . import cuda  # Triton is slow to import, and only Linux has it

    return cuda.Plan(x, weight, bias, residual, out, epilogue, dtype)


_plans = Plans(_plan)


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
    key = kinds((x, bias, residual, out)), weight.kind, options, dtype
    return _plans.find(key, x, weight, bias, residual, out, options, dtype)(x, weight, bias, residual, out)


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
