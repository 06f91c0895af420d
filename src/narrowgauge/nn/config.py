"""What the `weights` argument of layers and models may be."""

from dataclasses import asdict, dataclass

import torch

from ..formats.fp8_format import BLOCK, Block, check_block, fills_blocks
from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_format import GROUP_SIZES
from ..formats.int_weight import IntWeight
from ..quantize import weights as integers
from ..quantize.fp8 import reference as fp8
from ..quantize.fp8.api import quantize_fp8


@dataclass(frozen=True, kw_only=True)
class IntConfig:
    """The options of `quantize_weight`, as one value."""

    bits: int = 4
    group_size: int | None = 128
    symmetric: bool = True

    def __post_init__(self) -> None:
        integers.check_options(self.bits, self.group_size, self.symmetric)

    def quantize(self, weight: torch.Tensor) -> IntWeight:
        return integers.quantize_weight(weight, **asdict(self))


@dataclass(frozen=True, kw_only=True)
class FP8Config:
    """The options of `quantize_fp8`, as one value."""

    block: Block | None = (BLOCK, BLOCK)
    dtype: torch.dtype = torch.float8_e4m3fn
    power_of_two: bool = False

    def __post_init__(self) -> None:
        check_block(self.block, torch.Size([1 << 62] * 2))
        fp8.check_options(self.dtype, self.power_of_two)

    def quantize(self, weight: torch.Tensor) -> FP8Tensor:
        integers.check_weight(weight)
        return quantize_fp8(weight, **asdict(self)).prepare()


Weights = str | IntConfig | FP8Config
PRESETS = ("int4", "int8", "fp8")


def check_weights(weights: Weights) -> None:
    if not isinstance(weights, IntConfig | FP8Config) and weights not in PRESETS:
        raise ValueError(f"weights is {weights!r}; it must be 'int4', 'int8', 'fp8', an IntConfig or an FP8Config")


def config_for(weights: Weights, shape: torch.Size) -> IntConfig | FP8Config:
    check_weights(weights)
    if not isinstance(weights, str):
        return weights
    if weights == "fp8":  # other tools misread short blocks
        return FP8Config(block=(BLOCK, BLOCK) if fills_blocks(shape) else (1, None))
    if weights == "int8":
        return IntConfig(bits=8, group_size=None)
    return IntConfig(group_size=next((size for size in GROUP_SIZES if shape[1] % size == 0), min(GROUP_SIZES)))


def config_of(weight: IntWeight | FP8Tensor) -> IntConfig | FP8Config:
    if isinstance(weight, FP8Tensor):
        return FP8Config(block=weight.block, dtype=weight.dtype)
    return IntConfig(bits=weight.bits, group_size=weight.group_size, symmetric=weight.symmetric)
