"""A layer's tensors in the `pack-quantized` layout of compressed-tensors."""

from collections.abc import Mapping

import torch

from .int_format import FLOATS, Planes, count_groups
from .int_weight import IntWeight
from .stored import INDICES, WORDS, IntScheme, fetch
from .words import count_words, pack_words, unpack_words

KEYS = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")


def write(weight: IntWeight) -> dict[str, torch.Tensor]:
    """`weight` has no `group_index`."""
    return write_planes(weight.to_codes(), weight.bits)


def write_planes(plain: Planes, bits: int) -> dict[str, torch.Tensor]:
    codes, scales, zeros = plain
    tensors = {
        "weight_packed": pack_words(codes, bits, 1),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape, device=codes.device),
    }
    if zeros is not None:
        tensors["weight_zero_point"] = pack_words(zeros, bits, 0)
    return tensors


def read(tensors: Mapping[str, torch.Tensor], like: IntWeight) -> IntWeight:
    """Read a weight with the shape, bits and group size of `like`, which the tensors alone leave open."""
    plain, group_index = read_planes(tensors, like)
    return IntWeight.from_codes(*plain, like.bits, like.group_size, group_index)


def read_planes(tensors: Mapping[str, torch.Tensor], like: IntWeight | IntScheme) -> tuple[Planes, torch.Tensor | None]:
    (rows, width), bits = like.shape, like.bits
    groups = count_groups(width, like.group_size)
    shape = fetch(tensors, "weight_shape", (2,), INDICES)
    if not shape.is_meta and shape.tolist() != [rows, width]:
        raise ValueError(f"weight_shape is {shape.tolist()}; it must be {[rows, width]}")
    codes = unpack_words(fetch(tensors, "weight_packed", (rows, count_words(width, bits)), WORDS), bits, 1, width)
    scales = fetch(tensors, "weight_scale", (rows, groups), FLOATS)
    zeros = group_index = None
    if "weight_zero_point" in tensors or not like.symmetric:
        words = fetch(tensors, "weight_zero_point", (count_words(rows, bits), groups), WORDS)
        zeros = unpack_words(words, bits, 0, rows)
    if "weight_g_idx" in tensors:  # act-order, as older releases wrote it
        group_index = fetch(tensors, "weight_g_idx", (width,), INDICES)
    return Planes(codes, scales, zeros), group_index
