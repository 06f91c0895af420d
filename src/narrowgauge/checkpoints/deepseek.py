"""The `fp8` method: DeepSeek's and Qwen's blocks of 128 x 128, or one scale for a whole matrix."""

from collections.abc import Sequence

import torch

from ..formats.fp8_format import BLOCK, SCALE_DTYPES, Block, float_scales, scales_shape
from ..formats.fp8_tensor import FP8Tensor
from ..formats.stored import fetch
from .settings import Settings, Tensors, choice

CODES = torch.float8_e4m3fn
SCALES = ("weight_scale_inv", "weight_scale", "scale")  # all of them multiply
# Calibrated ranges of activations. `linear` finds its own for each call, so it needs none.
RANGES = ("input_scale", "input_zero_point", "activation_scale")


class DeepSeek:
    KEYS: tuple[str, ...] = ("weight", *SCALES, *RANGES)

    def __init__(self, settings: Settings) -> None:
        choice(settings, "FP8", "fmt", ("e4m3",), "e4m3")
        choice(settings, "FP8", "scale_fmt", ("float", "ue8m0"), "float")
        self.sized = choice(settings, "FP8", "weight_block_size", ([BLOCK, BLOCK], None)) is not None

    def read(self, tensors: Tensors, shape: torch.Size, names: Sequence[str]) -> FP8Tensor:
        name = next((name for name in SCALES if name in tensors), SCALES[0])
        whole = not self.sized and name in tensors and tensors[name].numel() == 1
        return read_fp8(tensors, name, shape, (None, None) if whole else (BLOCK, BLOCK))


def read_fp8(tensors: Tensors, name: str, shape: torch.Size, block: Block) -> FP8Tensor:
    data = fetch(tensors, "weight", tuple(shape), (CODES,))
    if block == (None, None) and name in tensors and tensors[name].numel() == 1:
        tensors = {name: tensors[name].reshape(1, 1)}
    return FP8Tensor(data, widened(fetch(tensors, name, scales_shape(shape, block), SCALE_DTYPES)), block)


def widened(scales: torch.Tensor) -> torch.Tensor:
    """Tools disagree on how to hold ue8m0 in a byte, and all of them take fp32."""
    return float_scales(scales) if scales.itemsize == 1 else scales
