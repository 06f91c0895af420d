"""The vocabulary that `IntWeight`, its layouts and its kernels share."""

from typing import NamedTuple

import torch

BITS = (4, 8)
GROUP_SIZES = (128, 64, 32)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_FEATURES = 1 << 20
SMALL_SCALE = 128


class IntFormat(NamedTuple):
    bits: int
    group_size: int | None
    out_features: int
    in_features: int
    width: int  # stored columns: `in_features`, plus any that `regroup` added to fill groups
    small_scales: bool = False  # whether all are known to be under SMALL_SCALE, which saves kernels an instruction

    @property
    def groups(self) -> int:
        return count_groups(self.width, self.group_size)

    @property
    def midpoint(self) -> int:
        return 1 << self.bits - 1


class Planes(NamedTuple):
    """Plain, they are uint8 `[..., out, width]`, float `[..., out, groups]` and uint8 `[..., out, groups]`.

    Packed, their shapes and dtypes are the layout's own.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None


def count_groups(width: int, group_size: int | None) -> int:
    return 1 if group_size is None else -(-width // group_size)


def check_scheme(bits: int, group_size: int | None) -> None:
    if type(bits) is not int or bits not in BITS:
        raise ValueError(f"bits is {bits!r}; it must be 4 or 8")
    if group_size is not None and (type(group_size) is not int or group_size not in GROUP_SIZES):
        raise ValueError(f"group_size is {group_size!r}; it must be 32, 64, 128 or None (per channel)")


def check_weight_shape(name: str, shape: torch.Size) -> None:
    if len(shape) not in (2, 3) or not all(0 < size <= MAX_FEATURES for size in shape):
        raise ValueError(
            f"{name} has shape {tuple(shape)}; it must be [out, in] or [experts, out, in], "
            f"with every size from 1 to {MAX_FEATURES}"
        )


def spread(per_group: torch.Tensor, form: IntFormat) -> torch.Tensor:
    """One value per group, as a tensor that broadcasts against the stored columns."""
    if form.group_size is None:
        return per_group
    return per_group.repeat_interleave(form.group_size, -1)[..., : form.width]


def decode(plain: Planes, form: IntFormat) -> torch.Tensor:
    """The fp32 values of the stored columns."""
    zeros = form.midpoint if plain.zeros is None else spread(plain.zeros, form)
    return plain.codes.float().sub_(zeros).mul_(spread(plain.scales, form))
