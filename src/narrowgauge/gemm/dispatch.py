"""Runs `linear` on real tensors. Checks and launch decisions are made once for each kind of call."""

from typing import Any

import torch

from ..formats.fp8_tensor import FP8Tensor
from ..runtime.plans import Plan, Plans, kinds
from . import cpu
from .checks import Weight, check_kernel_dtype, check_linear
from .epilogue import Epilogue
from .fp8 import linear as fp8
from .plain import wide_product

Optional = torch.Tensor | None


def _plan(
    x: torch.Tensor,
    weight: Weight,
    bias: Optional,
    residual: Optional,
    out: Optional,
    options: tuple[Any, ...],
    inputs: str,
    dtype: torch.dtype,
) -> Plan:
    epilogue = Epilogue(*options)
    check_linear(x, weight, bias, residual, out, epilogue)
    check_kernel_dtype(x)
    if isinstance(weight, FP8Tensor):
        return fp8.plan(x, weight, bias, residual, out, epilogue, fp8.quantizes(x, inputs), dtype)
    if not x.is_cuda:
        return cpu.plan(x, weight, bias, residual, epilogue, dtype)
    from . import cuda  # Triton is slow to import, and only Linux has it

    return cuda.Plan(x, weight, bias, residual, out, epilogue, dtype)


_plans = Plans(_plan)


def run(
    x: torch.Tensor,
    weight: Weight,
    bias: Optional,
    residual: Optional,
    out: Optional,
    options: tuple[Any, ...],
    inputs: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`options` are the fields of `Epilogue`."""
    key = kinds((x, bias, residual, out)), weight.kind, options, inputs, dtype
    return _plans.find(key, x, weight, bias, residual, out, options, inputs, dtype)(x, weight, bias, residual, out)


def input_gradient(upstream: torch.Tensor, weight: Weight) -> torch.Tensor:
    """upstream @ weight."""
    rows = upstream.reshape(-1, upstream.shape[-1])
    if upstream.is_cuda and isinstance(weight, FP8Tensor):
        result = wide_product(rows, weight.dequantize(rows.dtype)).to(rows.dtype)
    elif upstream.is_cuda and not isinstance(weight, FP8Tensor):
        from . import cuda

        result = cuda.input_gradient(rows, weight)
    else:
        sums = rows.new_empty(len(rows), weight.shape[-1], dtype=torch.float32)
        result = torch.mm(rows.float(), weight.dequantize(), out=sums).to(rows.dtype)  # out= keeps autocast away
    return result.view(*upstream.shape[:-1], weight.shape[-1])
