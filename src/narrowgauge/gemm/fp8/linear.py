"""`linear` with an FP8 weight: whether x is quantised, and the plan that follows."""

import torch

from ...formats import fp8_format
from ...formats.fp8_format import BLOCK
from ...formats.fp8_tensor import FP8Tensor
from ...quantize.fp8 import reference
from ...runtime import card as cards
from ...runtime.plans import Plan
from ..epilogue import Epilogue
from ..plain import wide_product
from . import cpu

Optional = torch.Tensor | None
MOST_16BIT_ROWS = 16  # that inputs="auto" leaves unquantised
INPUT_BLOCK, INPUT_DTYPE = (1, BLOCK), torch.float8_e4m3fn


def quantizes(x: torch.Tensor, inputs: str) -> bool:
    """Only Hopper multiplies FP8 as it is, so quantising gains nothing elsewhere."""
    if inputs == "auto":
        return x.is_cuda and x.shape[:-1].numel() > MOST_16BIT_ROWS and cards.card(x.device.index).hopper
    return inputs == "fp8"


def rounded(x: torch.Tensor) -> torch.Tensor:
    """The fp32 values of x once quantised. Gradients pass straight through."""
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    values = reference.quantize_fp8(rows, block=INPUT_BLOCK, dtype=INPUT_DTYPE).dequantize().view(x.shape)
    return values + (x - x.detach()) if x.requires_grad else values


def plan_inputs(x: torch.Tensor, device: torch.device) -> tuple[Plan, FP8Tensor]:
    """How to quantise a matrix like x on a GPU, and the form of the result."""
    from ...quantize.fp8 import cuda

    blocks = fp8_format.scales_shape(x.shape, INPUT_BLOCK)
    data = torch.empty_strided(x.shape, fp8_format.data_strides(x.shape), dtype=INPUT_DTYPE, device="meta")
    scales = torch.empty_strided(blocks, fp8_format.scale_strides(blocks, INPUT_BLOCK), device="meta")
    return cuda.plan(x, INPUT_BLOCK, INPUT_DTYPE, False, device.index), FP8Tensor(data, scales, INPUT_BLOCK)


def plan(
    x: torch.Tensor, weight: FP8Tensor, bias: Optional, residual: Optional, out: Optional, epilogue: Epilogue,
    quantized: bool, dtype: torch.dtype,
) -> Plan:  # fmt: skip
    rows, (height, width) = x.shape[:-1].numel(), weight.shape

    def without_kernel(
        x: torch.Tensor, w: FP8Tensor, bias: Optional, residual: Optional, out: Optional
    ) -> torch.Tensor:
        matrix = x.reshape(rows, width)
        if x.is_cuda and x.numel() and not quantized:
            sums = wide_product(matrix, w.dequantize(x.dtype).T)
        else:
            sums = cpu.product(rounded(matrix) if quantized else matrix, w)
        return epilogue.finish(sums.view(*x.shape[:-1], height), bias, residual, out, dtype)

    if not x.is_cuda or not x.numel():
        return without_kernel
    from ..config import PORTABLE_ROWS
    from .cuda import Product

    shape = *x.shape[:-1], height // 2 if epilogue.gated else height
    operands = {"bias": bias, "residual": residual, "out": out, "flat": True}
    if not quantized:
        if rows > PORTABLE_ROWS and not cards.card(x.device.index).hopper:
            return without_kernel
        multiply = Product(x, weight, shape, dtype, epilogue, **operands)  # type: ignore[arg-type]
        return lambda x, w, bias, residual, out: multiply(x, None, w.data, w.scales, None, bias, residual, out)

    quantize, like = plan_inputs(x.reshape(rows, width), x.device)
    multiply = Product(like, weight, shape, dtype, epilogue, **operands)  # type: ignore[arg-type]

    def in_fp8(x: torch.Tensor, weight: FP8Tensor, bias: Optional, residual: Optional, out: Optional) -> torch.Tensor:
        data, scales = quantize(x if x.ndim == 2 else x.reshape(rows, width))
        return multiply(data, scales, weight.data, weight.scales, None, bias, residual, out)

    return in_fp8
