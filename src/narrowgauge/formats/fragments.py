"""The GPU layout: codes in the order of the tensor cores' A fragments, which mma.sync and wgmma share.

A *strip* is 8 rows from the first half of the weight and the matching 8 from the second half. A thread's fragment
covers rows r and r + 8 of a strip, so it holds a gate value and its up value whatever the weight's height.

Along a strip, each *chunk* of 512 bytes gives 16 bytes to each of a warp's lanes. The two halves of a 32-bit word
hold neighbouring columns, so one mask yields a pair of 16-bit values.

    codes           int32 [..., strips, chunks * 128]
    scales, zeros   [..., strips, groups * 16], ordered group, row, half
"""

import torch
import torch.nn.functional as F

from .int_format import IntFormat, Planes

STRIP_ROWS = 16
CHUNK_WORDS = 128


def chunk_columns(bits: int) -> int:
    return 256 // bits


def half_height(out_features: int) -> int:
    return -(-out_features // 2)


def count_strips(out_features: int) -> int:
    return -(-out_features // STRIP_ROWS)


def _to_strips(rows: torch.Tensor) -> torch.Tensor:
    """[..., out, columns] to [..., strips, row, half, columns]."""
    halves = F.pad(rows, (0, 0, 0, rows.shape[-2] % 2)).unflatten(-2, (2, -1))
    return F.pad(halves, (0, 0, 0, -halves.shape[-2] % 8)).unflatten(-2, (-1, 8)).movedim(-4, -2)


def _from_strips(strips: torch.Tensor, height: int) -> torch.Tensor:
    halves = strips.movedim(-2, -4).flatten(-3, -2)[..., : half_height(height), :]
    return halves.flatten(-3, -2)[..., :height, :]


def _pack_groups(values: torch.Tensor) -> torch.Tensor:
    return _to_strips(values).movedim(-1, -3).flatten(-3).contiguous()


def _unpack_groups(packed: torch.Tensor, height: int) -> torch.Tensor:
    return _from_strips(packed.unflatten(-1, (-1, 8, 2)).movedim(-3, -1), height).clone(
        memory_format=torch.contiguous_format
    )


def pack(plain: Planes, form: IntFormat) -> Planes:
    strips = _to_strips(F.pad(plain.codes, (0, -form.width % chunk_columns(form.bits)), value=form.midpoint))
    octets = 8 // form.bits  # runs of 8 columns that one word draws from
    # [strip, row, half, chunk, word, octet, lane, side] to [strip, chunk, row, lane, word, side, octet, half]
    fields = strips.reshape(strips.shape[:-3].numel(), 8, 2, -1, 4, octets, 4, 2).permute(0, 3, 1, 6, 4, 7, 5, 2)
    if form.bits == 4:
        fields = fields[..., 0] | fields[..., 1] << 4
    words = fields.contiguous().view(*strips.shape[:-3], -1).view(torch.int32)
    return Planes(words, _pack_groups(plain.scales), None if plain.zeros is None else _pack_groups(plain.zeros))


def unpack(packed: Planes, form: IntFormat) -> Planes:
    leading, height = packed.codes.shape[:-1], form.out_features
    fields = packed.codes.view(torch.uint8)
    if form.bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], -1)
    strips = fields.view(leading.numel(), -1, 8, 4, 4, 2, 8 // form.bits, 2).permute(0, 2, 7, 1, 4, 6, 3, 5)
    codes = _from_strips(strips.reshape(*leading, 8, 2, -1), height)[..., : form.width]
    zeros = None if packed.zeros is None else _unpack_groups(packed.zeros, height)
    return Planes(codes, _unpack_groups(packed.scales, height), zeros)
