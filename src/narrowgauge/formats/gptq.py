"""A layer's tensors in the GPTQ v2 layout, which has a place for act-order. v2 stores zeros as they are."""

from collections.abc import Mapping

import torch

from .int_format import FLOATS, Planes
from .int_weight import IntWeight
from .regroup import consecutive
from .stored import INDICES, WORDS, IntScheme, fetch
from .words import count_words, pack_words, unpack_words

KEYS = ("qweight", "qzeros", "scales", "g_idx")


def write(weight: IntWeight) -> dict[str, torch.Tensor]:
    codes, scales, zeros = weight.to_codes()
    group_index = weight.group_index
    if group_index is None:
        group_index = consecutive(weight.shape[1], weight.group_size, weight.device)
    if zeros is None:
        zeros = torch.full_like(scales, weight.form.midpoint, dtype=torch.uint8)
    return {
        "qweight": pack_words(codes.T, weight.bits, 0),
        "qzeros": pack_words(zeros.T, weight.bits, 1),
        "scales": scales.T.contiguous(),
        "g_idx": group_index,
    }


def read(tensors: Mapping[str, torch.Tensor], like: IntWeight) -> IntWeight:
    """Read a weight with the shape, bits and group size of `like`, which the tensors alone leave open."""
    plain, group_index = read_planes(tensors, like)
    per_channel = like.group_size is None and not group_index.any()
    return IntWeight.from_codes(*plain, like.bits, like.group_size, None if per_channel else group_index)


def read_planes(tensors: Mapping[str, torch.Tensor], like: IntWeight | IntScheme) -> tuple[Planes, torch.Tensor]:
    (rows, width), bits = like.shape, like.bits
    codes = unpack_words(fetch(tensors, "qweight", (count_words(width, bits), rows), WORDS), bits, 0, width)
    scales = fetch(tensors, "scales", (None if like.group_size else 1, rows), FLOATS)
    zeros = unpack_words(fetch(tensors, "qzeros", (len(scales), count_words(rows, bits)), WORDS), bits, 1, rows)
    return Planes(codes.T, scales.T, unless_symmetric(zeros.T, bits)), fetch(tensors, "g_idx", (width,), INDICES)


def unless_symmetric(zeros: torch.Tensor, bits: int) -> torch.Tensor | None:
    return None if (zeros == 1 << bits - 1).all() else zeros
