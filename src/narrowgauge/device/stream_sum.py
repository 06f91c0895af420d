"""Summing a tile that stream-K cut between blocks, in a fixed order, through global memory.

The block with the tile's first step owns it. Every other block meets it before any other shared tile, and each of its
warps leaves its sums in the block's slot and raises a flag of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime.compat import TIGHT_REGISTERS
from .arguments import Work
from .flags import await_flag, raise_flag
from .schedule import block_rank, last_rank


@gluon.jit
def _by_thread(sums: gl.tensor) -> gl.tensor:
    """[eight tokens, value], with four neighbouring values in each thread, so that a warp touches whole lines."""
    WARPS: gl.constexpr = sums.shape[0] // 16
    EIGHTS: gl.constexpr = sums.shape[1] // 8
    values = sums.reshape([WARPS, 2, 8, EIGHTS, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([EIGHTS, 128 * WARPS])
    return gl.convert_layout(values, gl.BlockedLayout([1, 4], [1, 32], [1, WARPS], [1, 0]), assert_trivial=True)


@gluon.jit
def _as_sums(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    sums = values.reshape([values.shape[0], like.shape[0] // 16, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5)
    return gl.convert_layout(sums.reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def _slot(values: gl.tensor, work: Work, rank: gl.tensor, scratch: gl.tuple) -> gl.tuple:
    """Where a block's values go, which of them are of real tokens, and each warp's flag."""
    LAYOUT: gl.constexpr = values.type.layout
    eight = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    offsets = eight * values.shape[1] + gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    warp = gl.arange(
        0, gl.num_warps(), gl.SliceLayout(0, gl.BlockedLayout([1, 1], [32, 1], [1, gl.num_warps()], [0, 1]))
    )
    return (
        scratch[0] + rank * values.numel + offsets,
        8 * eight < work.tile_tokens,
        scratch[1] + rank * warp.numel + warp,
    )


@gluon.jit
def hand_over(sums: gl.tensor, work: Work, scratch: gl.tuple) -> None:
    values = _by_thread(sums)
    places, real, flags = _slot(values, work, block_rank(), scratch)
    gl.store(places, values, real)
    raise_flag(flags, scratch[2])


@gluon.constexpr_function
def _tight_registers() -> bool:
    return TIGHT_REGISTERS


@gluon.jit
def collect(sums: gl.tensor, work: Work, tile: gl.tensor, scratch: gl.tuple) -> gl.tensor:
    """Add what the other blocks of this tile left, if there are any. The last of them is the first to be ready."""
    values = _by_thread(sums)
    rank = last_rank(work, tile)
    while (tile < work.shared_tiles) & (rank > block_rank()):
        places, real, flags = _slot(values, work, rank, scratch)
        await_flag(flags, scratch[2], True)
        # Sums of tokens that are not real are never stored, so reading them does no harm.
        values += gl.load(places, None if _tight_registers() else real, cache_modifier=".cg")
        rank -= 1
    return _as_sums(values, sums)
