"""Summing a tile that stream-K cut between blocks, in a fixed order, through global memory.

The block with the tile's first step owns it. Every other block meets the tile first thing, leaves its sums in its own
slot and raises the slot's flag. See `runtime.scratch` for the flags.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime.compat import barrier
from .arguments import Work
from .schedule import block_rank, first_shared_step


@gluon.jit
def _slot_offsets(sums: gl.tensor) -> gl.tensor:
    """The order of the accumulator's registers, so that a warp touches whole lines."""
    ROWS: gl.constexpr = sums.shape[0]
    MMA: gl.constexpr = sums.type.layout
    row = gl.arange(0, ROWS, gl.SliceLayout(1, MMA))[:, None]
    pair = gl.arange(0, sums.shape[1], gl.SliceLayout(0, MMA))[None, :]
    return gl.max_contiguous(gl.multiple_of(row * 8 + pair // 8 * (ROWS * 8) + pair % 8, [2, 2]), [1, 2])


@gluon.jit
def hand_over(sums: gl.tensor, scratch: gl.tuple) -> None:
    partials, flags, raised = scratch
    slot = block_rank()
    gl.store(partials + slot * sums.numel + _slot_offsets(sums), sums)
    barrier()
    gl.atomic_xchg(flags + slot, raised, sem="release")


@gluon.jit
def collect(
    sums: gl.tensor,
    work: Work,
    tile: gl.tensor,
    scratch: gl.tuple,
) -> gl.tensor:
    """Add what the other blocks of this tile left, if there are any."""
    partials, flags, raised = scratch
    offsets = _slot_offsets(sums)
    rank = block_rank() + 1
    while (tile < work.shared_tiles) & (first_shared_step(work, rank) < (tile + 1) * work.steps):
        while gl.atomic_cas(flags + rank, raised, raised * 0, sem="acquire") != raised:
            pass
        sums += gl.load(partials + rank * sums.numel + offsets, cache_modifier=".cg")
        rank += 1
    return sums
