"""`quantize_fp8`. Checks and launch decisions are made once for each kind of call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...formats import fp8_format
from ...formats.fp8_format import BLOCK, Block
from ...formats.fp8_tensor import FP8Tensor, seal
from ...runtime.plans import Plan, Plans, kinds
from ...runtime.tracing import needs_dispatcher
from . import reference

Pair = tuple[torch.Tensor, torch.Tensor]
WEIGHT_BLOCK = BLOCK, BLOCK


def _plan_codes(x: torch.Tensor, block: Block, dtype: torch.dtype, power_of_two: bool) -> Plan:
    """From tensors like x to their data and scales."""
    if x.is_cuda and x.numel():
        from .cuda import plan  # Triton is slow to import, and only Linux has it

        return plan(x, block, dtype, power_of_two, x.device.index)
    return partial(reference.quantize, block=block, dtype=dtype, power_of_two=power_of_two)


def _plan(x: torch.Tensor, block: Any, dtype: torch.dtype, power_of_two: bool) -> Plan:
    block = reference.check(x, block, dtype, power_of_two)
    codes = _plan_codes(x, block, dtype, power_of_two)

    def prepare(x: torch.Tensor) -> FP8Tensor:
        with torch.inference_mode(False):
            data, scales = codes(x)
        return seal(data, scales, block)

    return prepare if block == WEIGHT_BLOCK else lambda x: FP8Tensor.unchecked(*codes(x), block)  # type: ignore[call-arg]


_plans = Plans(_plan)


def _run(x: torch.Tensor, block: Any, dtype: torch.dtype, power_of_two: bool) -> FP8Tensor:
    block = tuple(block) if isinstance(block, list) else block
    return _plans.find((kinds((x,)), block, dtype, power_of_two), x, block, dtype, power_of_two)(x)


@torch.library.custom_op("narrowgauge::quantize_fp8", mutates_args=())
def _op(x: torch.Tensor, rows: int | None, columns: int | None, dtype: torch.dtype, power_of_two: bool) -> Pair:
    result = _run(x, (rows, columns), dtype, power_of_two)
    return result.data, result.scales


@_op.register_fake
def _(x: torch.Tensor, rows: int | None, columns: int | None, dtype: torch.dtype, power_of_two: bool) -> Pair:
    shape = fp8_format.scales_shape(x.shape, (rows, columns))
    return (
        x.new_empty_strided(x.shape, fp8_format.data_strides(x.shape), dtype=dtype),
        x.new_empty_strided(shape, fp8_format.scale_strides(shape, (rows, columns)), dtype=torch.float32),
    )


def quantize_fp8(
    x: torch.Tensor,
    *,
    block: Sequence[int | None] | None = (1, 128),
    dtype: torch.dtype = torch.float8_e4m3fn,
    power_of_two: bool = False,
) -> FP8Tensor:
    """Round `[..., rows, columns]` to FP8, with an fp32 scale for each block that fits its largest magnitude.

    Args:
        x: fp16, bf16 or fp32, with any strides. The result is detached from it.
        block: (1, 128) for activations and (128, 128) for weights. None stands for a whole axis, so (1, None) is per
            row, and None alone per matrix.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        power_of_two: Round the scales up to powers of two.
    """
    if not needs_dispatcher(x):
        return _run(x, block, dtype, power_of_two)
    checked = reference.check(x, block, dtype, power_of_two)
    data, scales = _op(x.detach(), *checked, dtype, bool(power_of_two))
    return FP8Tensor.unchecked(data, scales, checked)
