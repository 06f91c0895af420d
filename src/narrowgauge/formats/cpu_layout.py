"""The layout off the GPU: the one that PyTorch's packed CPU products read.

int8 codes are signed. int4 codes lie in *tiles* of rows, column by column, with the first half of a tile's rows in
the low nibbles and the second half in the high ones.

    int8 codes      int8 [..., out, width]
    int4 codes      uint8 [..., tiles, width * tile rows / 2]
    scales, zeros   [..., groups * out]
"""

from functools import cache

import torch
import torch.nn.functional as F

from .int_format import IntFormat, Planes


@cache
def kernel_tile_rows() -> int | None:
    """The tile of PyTorch's int4 product: 64 rows with AVX-512, 32 with AVX2, and None if it wants another layout."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (128, 32), dtype=torch.uint8, device="cpu", generator=generator)
    theirs = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1).flatten()
    return next((rows for rows in (64, 32) if torch.equal(_to_tiles(codes, rows).flatten(), theirs)), None)


def tile_rows(form: IntFormat) -> int:
    rows = kernel_tile_rows()
    return rows if rows and form.out_features % rows == 0 else 2  # padding to a whole tile would waste memory


def _to_tiles(codes: torch.Tensor, rows: int) -> torch.Tensor:
    first, second = F.pad(codes, (0, 0, 0, codes.shape[-2] % 2)).unflatten(-2, (-1, 2, rows // 2)).unbind(-3)
    return (first | second << 4).mT.flatten(-2).contiguous()


def signed_rows(packed: Planes, form: IntFormat, start: int, stop: int) -> torch.Tensor:
    """Code minus midpoint, as int8 `[..., rows, width]` with any strides. `start` is a multiple of 64."""
    if form.bits == 8:
        return packed.codes[..., start:stop, :]
    rows = tile_rows(form)
    tiles = packed.codes[..., start // rows : -(-stop // rows), :].view(torch.int8)
    first, second = ((half & 15).sub_(8).unflatten(-1, (form.width, -1)) for half in (tiles, tiles >> 4))
    # Columns stay outermost, as they are in a tile, because transposing single bytes is slow.
    signed = torch.stack([first.transpose(-3, -2), second.transpose(-3, -2)], -2).flatten(-3).mT
    return signed[..., : stop - start, :]


def _pack_groups(values: torch.Tensor) -> torch.Tensor:
    return values.mT.clone(memory_format=torch.contiguous_format).flatten(-2)


def group_view(packed: torch.Tensor, form: IntFormat) -> torch.Tensor:
    """Packed scales or zeros, as `[..., out, groups]`."""
    return packed.unflatten(-1, (-1, form.out_features)).mT


def _unpack_groups(packed: torch.Tensor, form: IntFormat) -> torch.Tensor:
    return group_view(packed, form).clone(memory_format=torch.contiguous_format)


def pack(plain: Planes, form: IntFormat) -> Planes:
    if form.bits == 8:
        codes = (plain.codes ^ form.midpoint).contiguous().view(torch.int8)
    else:
        codes = _to_tiles(plain.codes, tile_rows(form))
    return Planes(codes, _pack_groups(plain.scales), None if plain.zeros is None else _pack_groups(plain.zeros))


def unpack(packed: Planes, form: IntFormat) -> Planes:
    codes = (signed_rows(packed, form, 0, form.out_features).view(torch.uint8) + form.midpoint).contiguous()
    zeros = None if packed.zeros is None else _unpack_groups(packed.zeros, form)
    return Planes(codes, _unpack_groups(packed.scales, form), zeros)


def cat(parts: list[tuple[Planes, IntFormat]], form: IntFormat) -> Planes | None:
    """Join along the rows without unpacking the codes, if the tiles allow that."""
    if form.bits == 4 and any(tile_rows(own) != tile_rows(form) or own.out_features % 2 for _, own in parts):
        return None

    def groups(plane: int) -> torch.Tensor:
        return _pack_groups(torch.cat([group_view(packed[plane], own) for packed, own in parts], -2))  # type: ignore[arg-type]

    return Planes(
        torch.cat([p.codes for p, _ in parts], -2), groups(1), None if parts[0][0].zeros is None else groups(2)
    )
