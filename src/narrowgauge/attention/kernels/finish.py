"""From the warps' states to the result, merging in a fixed order: a block's teams, then the blocks that share a tile.

Those blocks form a tree. Its root has the tile's first step and writes the result. Any other block meets the tile
first thing, and leaves one part in its own slot of the scratch memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.flags import await_flag, raise_flag
from ...device.merge import absorb, as_part, empty_total
from ...device.overlap import await_previous_kernel
from ...device.ptx import pinned, shared_base
from ...device.views import axis, axis_beside, cell, load_column, store_column
from ...runtime.compat import barrier
from .arguments import Grid, Results
from .queries import warp_rows
from .stages import value_channels
from .tokens import narrow, row_layout


@gluon.jit
def _row_start(team: gl.tensor, row: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.queries_offset + (team * S.part_rows + row) * S.part_bytes


@gluon.jit
def merge_teams(state: gl.tuple, factor: gl.tensor, spoilt: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Over the ring, once every warp has left it. Queries that are `spoilt` become NaN."""
    MMA: gl.constexpr = state[2].type.layout
    LAYOUT: gl.constexpr = row_layout(S.held_rows, S.padded, S.warps)
    values, logs = as_part((state[0], gl.sum(state[1], 1)[:, None, :], state[2]))
    starts, index = _row_start(axis(0, S.warps, MMA) // S.team_warps, warp_rows(MMA, S), S), axis(1, S.padded, MMA)
    addresses = pinned(starts + 4 * value_channels(index & 7, S)) + 4 * value_channels(index & -8, S)
    warp_memory.store(addresses, values * factor, True, 1)
    warp_memory.store(starts + 4 * S.padded, gl.where(spoilt, float("nan"), logs), True, 1)
    barrier()
    starts = _row_start(axis(0, S.teams, LAYOUT), axis(1, S.held_rows, LAYOUT), S)
    channel, lanes = axis(2, S.padded, LAYOUT), LAYOUT.size_per_thread[2] * (LAYOUT.threads_per_warp[2] - 1)
    addresses = pinned(starts + 4 * (channel & lanes)) + 4 * (channel & ~lanes)
    parts = warp_memory.load(addresses, gl.float32, LAYOUT.size_per_thread[2])
    total = empty_total(S.held_rows, S.padded, LAYOUT)
    return absorb(total, parts, warp_memory.load(starts + 4 * S.padded, gl.float32, 1))


@gluon.jit
def _own_slot(scratch: gl.tuple, LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Where this block's values and logs go."""
    row = axis(1, S.held_rows, LAYOUT)
    start = scratch[0] + gl.program_id(0) * S.slot_floats
    return start + row * S.padded + axis(2, S.padded, LAYOUT), start + S.held_rows * S.padded + row


@gluon.jit
def merge_blocks(
    total: gl.tuple, live: gl.tensor, rank: gl.tensor, blocks: gl.tensor, grid: Grid, scratch: gl.tuple, S: gl.constexpr
) -> gl.tuple:
    """This block is number `rank` of the tile's. The same warp has the same rows in each, so flags are by warp."""
    LAYOUT: gl.constexpr = total[2].type.layout
    LANES: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 1, 32], [1, S.warps, 1], [2, 1, 0])
    flag, lane = scratch[1] + gl.program_id(0) * S.warps + axis(1, S.warps, LANES), axis(2, 32, LANES)
    places = _own_slot(scratch, LAYOUT, S)
    stride = 1
    while (stride < blocks) & (rank % (stride * (S.children + 1)) == 0):
        children, apart = gl.minimum((blocks - rank - 1) // stride, S.children), stride * grid.heads
        await_flag(flag - (lane + 1) * apart * S.warps, scratch[2], lane < children)
        for first in range(0, children, S.parts):
            child, step = axis(0, S.parts, LAYOUT), -(apart * S.slot_floats).to(gl.int64)
            values, logs = places[0] + (first + 1) * step + child * step, places[1] + (first + 1) * step + child * step
            there = live & (child < children - first)
            total = absorb(total, gl.load(values, there, cache_modifier=".cg"), load_column(logs, there, -float("inf")))
        stride *= S.children + 1
    if rank > 0:
        part = as_part(total)
        gl.store(places[0], part[0], live)
        store_column(places[1], part[1], live)
        raise_flag(flag, scratch[2])
    return total


@gluon.jit
def write_results(
    total: gl.tuple, results: Results, place: gl.tuple, live: gl.tensor, in_batch: gl.tensor, S: gl.constexpr
) -> None:
    """`place` is each row's token and head."""
    LOG2_E: gl.constexpr = 1.4426950408889634
    channel = axis_beside(total[2], 2, S.padded)
    real = live & (channel < S.dim)
    if len(results.earlier):
        await_previous_kernel(S.overlap)
        values = gl.load(cell(results.earlier[0], place) + channel, real)
        total = absorb(total, values, load_column(cell(results.earlier[1], place), live, 0.0) * LOG2_E)
    if len(results.sinks):
        sinks = gl.load(cell(results.sinks, (place[1],)), in_batch, -float("inf")).to(gl.float32)
        total = absorb(total, gl.zeros_like(total[2]), sinks * LOG2_E)
    values, logs = as_part(total)
    if len(results.out_scale):
        scale = results.out_scale[0] if len(results.out_scale) == 1 else gl.load(results.out_scale.start)
        values = narrow(values, scale, gl.float8e4nv)
    gl.store(cell(results.out, place) + channel, values, real)
    if len(results.lse):
        store_column(cell(results.lse, place), logs * (1 / LOG2_E), live)
