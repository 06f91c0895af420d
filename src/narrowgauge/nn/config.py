"""What the `weights` argument of layers and models may be."""

from dataclasses import dataclass

from ..formats.int_format import GROUP_SIZES
from ..quantize.weights import check_options


@dataclass(frozen=True, kw_only=True)
class IntConfig:
    """The options of `quantize_weight`, as one value."""

    bits: int = 4
    group_size: int | None = 128
    symmetric: bool = True

    def __post_init__(self) -> None:
        check_options(self.bits, self.group_size, self.symmetric)


PRESETS = ("int4", "int8")


def check_weights(weights: str | IntConfig) -> None:
    if not isinstance(weights, IntConfig) and weights not in PRESETS:
        raise ValueError(f"weights is {weights!r}; it must be 'int4', 'int8' or an IntConfig")


def config_for(weights: str | IntConfig, in_features: int) -> IntConfig:
    check_weights(weights)
    if isinstance(weights, IntConfig):
        return weights
    if weights == "int8":
        return IntConfig(bits=8, group_size=None)
    return IntConfig(group_size=next((size for size in GROUP_SIZES if in_features % size == 0), min(GROUP_SIZES)))
