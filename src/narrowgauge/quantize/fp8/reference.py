"""The PyTorch form of `quantize_fp8`, and the checks that both forms share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ...formats import fp8_format
from ...formats.fp8_format import LARGEST, Block
from ...formats.fp8_tensor import FP8Tensor
from ...formats.int_format import FLOATS
from ...runtime.checks import expect_tensor

SMALLEST_SCALE = 2.0**-126
NAN_CODE = 0x7F  # in both formats


def check_options(dtype: torch.dtype, power_of_two: bool) -> None:
    if dtype not in tuple(LARGEST):
        raise ValueError(f"dtype is {dtype!r}; it must be torch.float8_e4m3fn or torch.float8_e5m2")
    if power_of_two not in (False, True):
        raise ValueError(f"power_of_two is {power_of_two!r}; it must be True or False")


def check(x: torch.Tensor, block: Sequence[int | None] | None, dtype: torch.dtype, power_of_two: bool) -> Block:
    expect_tensor("x", x)
    if x.dtype not in FLOATS:
        raise ValueError(f"x has dtype {x.dtype}; it must be {' or '.join(map(str, FLOATS))}")
    fp8_format.check_shape("x", x.shape)
    check_options(dtype, power_of_two)
    return fp8_format.check_block(block, x.shape)


def largest_magnitudes(x: torch.Tensor, block: Block) -> torch.Tensor:
    """Each block's, in fp32. A NaN counts as the largest."""
    shape = fp8_format.scales_shape(x.shape, block)
    if x.numel() == 0:
        return x.new_zeros(shape, dtype=torch.float32)
    rows, columns = (step or size for step, size in zip(block, x.shape[-2:], strict=True))
    if x.shape[-1] % columns or x.shape[-2] % rows:
        x = F.pad(x, (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    blocks = x.unflatten(-1, (shape[-1], columns)).unflatten(-3, (shape[-2], rows))
    return torch.linalg.vector_norm(blocks, torch.inf, (-3, -1)).float()


def quantize(
    x: torch.Tensor, block: Block, dtype: torch.dtype, power_of_two: bool, floor: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.detach()
    largest = largest_magnitudes(x, block).clamp(min=floor)
    # By a tensor, because on a GPU PyTorch would multiply by a number's reciprocal.
    scales = (largest / torch.full_like(largest, LARGEST[dtype])).clamp(min=SMALLEST_SCALE)
    if power_of_two:
        scales = (scales.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    scales = torch.where(largest.isfinite(), scales, torch.nan)
    quotients = x.float() / fp8_format.spread(scales, block, x.shape)
    codes = quotients.to(dtype).view(torch.uint8).masked_fill(quotients.isnan(), NAN_CODE).view(dtype)
    strides = fp8_format.data_strides(x.shape), fp8_format.scale_strides(scales.shape, block)
    return _restrided(codes, strides[0]), _restrided(scales, strides[1])


def _restrided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor).data  # `.data` counts writes from 0 again


def quantize_fp8(
    x: torch.Tensor,
    *,
    block: Sequence[int | None] | None = (1, 128),
    dtype: torch.dtype = torch.float8_e4m3fn,
    power_of_two: bool = False,
) -> FP8Tensor:
    """`narrowgauge.quantize_fp8` on any device, bit for bit."""
    checked = check(x, block, dtype, power_of_two)
    return FP8Tensor(*quantize(x, checked, dtype, power_of_two), checked)
