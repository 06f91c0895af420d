"""The product with an FP8 weight where there is no NVIDIA GPU."""

import torch

from ...formats.fp8_format import float_scales, spread
from ...formats.fp8_tensor import FP8Tensor
from ..slabs import apply_by_group, slab_product


def product(x: torch.Tensor, weight: FP8Tensor) -> torch.Tensor:
    """x @ weight.T in fp32, for a matrix."""
    scales = spread(float_scales(weight.scales), (weight.block[0], None), weight.shape).expand(weight.shape[0], -1)

    def decode(start: int, stop: int) -> torch.Tensor:
        values = _widened(weight.data[start:stop].contiguous())
        apply_by_group(torch.Tensor.mul_, values, scales[start:stop], weight.block[1])
        return values

    return slab_product(x, weight.shape[0], decode)


def _widened(codes: torch.Tensor) -> torch.Tensor:
    """Through the bits of fp16, because PyTorch converts FP8 one value at a time."""
    signed = codes.view(torch.int8)
    if codes.dtype == torch.float8_e5m2:
        return signed.short().mul_(256).view(torch.float16).float()
    if not codes.is_cpu or not codes.numel() or signed.amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF:
        return codes.float()  # the bits below would turn NaN into a number
    return signed.short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
