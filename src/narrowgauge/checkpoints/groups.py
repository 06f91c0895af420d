"""Translate between a checkpoint's groups and those that kernels take, without changing a value.

Other tools misread a short last group, so a weight that has one is written in smaller groups that repeat their scales.
"""

import torch

from ..formats.int_format import GROUP_SIZES, Planes
from ..formats.int_weight import IntWeight
from ..formats.regroup import consecutive, is_consecutive


def repeated(values: torch.Tensor, times: int, length: int, dim: int = -1) -> torch.Tensor:
    return values.repeat_interleave(times, dim).narrow(dim, 0, length).contiguous()


def merged(values: torch.Tensor, times: int, dim: int = -1) -> torch.Tensor | None:
    """The inverse of `repeated`, or None if the values do not repeat."""
    firsts = values.movedim(dim, 0)[::times].movedim(0, dim)
    return firsts if torch.equal(repeated(firsts, times, values.shape[dim], dim), values) else None


def int_weight(plain: Planes, bits: int, size: int | None, group_index: torch.Tensor | None = None) -> IntWeight:
    width = plain.codes.shape[-1]
    if group_index is not None and is_consecutive(group_index, size):
        group_index = None
    if group_index is None and size is not None:
        plain, size = _with_short_group(plain, size)
    if size is None or size in GROUP_SIZES:
        return IntWeight.from_codes(*plain, bits, size, group_index)
    if size >= width:
        return IntWeight.from_codes(*plain, bits, None, group_index)
    part = next((part for part in GROUP_SIZES if size % part == 0), None)
    if part is None:
        raise ValueError(f"group_size is {size}; it must be a multiple of {min(GROUP_SIZES)}, or per channel")
    group_index = consecutive(width, size, plain.codes.device) if group_index is None else group_index
    return IntWeight.from_codes(*plain, bits, part, group_index)


def _with_short_group(plain: Planes, size: int) -> tuple[Planes, int]:
    for whole in GROUP_SIZES:
        if whole > size and whole % size == 0 and plain.codes.shape[-1] % whole:
            scales = merged(plain.scales, whole // size)
            zeros = None if plain.zeros is None else merged(plain.zeros, whole // size)
            if scales is not None and (zeros is None) == (plain.zeros is None):
                return Planes(plain.codes, scales, zeros), whole
    return plain, size
