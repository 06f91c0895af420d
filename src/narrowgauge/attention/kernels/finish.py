"""From the teams' parts to the result, merging the blocks that share a tile in a fixed order.

Those blocks form a tree. Its root has the tile's first step and writes the result. Any other block meets the tile
first thing, and leaves one part in its own slot of the scratch memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.flags import await_flag, raise_flag
from ...device.merge import absorb, as_part
from ...device.ptx import pinned, shared_base, unhoisted
from ...device.views import axis, axis_beside, below, moved, store_column
from .arguments import Batch, Grid, Results
from .queries import identify
from .results import write_results
from .schedule import Segment
from .teams import merge_teams, read_parts


@gluon.jit
def _copy_parts(
    slot: gl.tensor, apart: gl.tensor, start: gl.tensor, count: gl.tensor, live: gl.tensor, S: gl.constexpr
) -> None:
    """Each warp copies the rows that it will read."""
    LAYOUT: gl.constexpr = live.type.layout
    VECTOR: gl.constexpr = LAYOUT.size_per_thread[2]
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1, 1, 1], LAYOUT.threads_per_warp, LAYOUT.warps_per_cta, LAYOUT.order)
    LANES: gl.constexpr = LAYOUT.threads_per_warp[2]
    live = gl.convert_layout(live, ONE_EACH, assert_trivial=True)
    part, row, lane = axis(0, S.parts, ONE_EACH), axis(1, S.held_rows, ONE_EACH), axis(2, LANES, ONE_EACH)
    sources, targets = slot + row * (S.part_bytes // 4), start + row * S.part_bytes
    starts = moved(sources + lane * VECTOR, part, apart)
    for first in gl.static_range(0, S.padded, LANES * VECTOR):
        places = pinned(targets + 4 * VECTOR * lane) + (part * (S.held_rows * S.part_bytes) + 4 * first)
        warp_memory.copy(places, starts + first, live & (part < count), True, 4 * VECTOR)
    part = axis(2, max(S.parts, LANES), ONE_EACH)
    places = targets + part * (S.held_rows * S.part_bytes) + 4 * S.padded
    warp_memory.copy(places, moved(sources + S.padded, part, apart), live & (part < count), part < S.parts, 4)


@gluon.jit
def _absorb_children(
    total: gl.tuple, slot: gl.tensor, apart: gl.tensor, children: gl.tensor, live: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    """Through shared memory, which has room for more of them in flight than registers have."""
    BYTES: gl.constexpr = S.held_rows * S.part_bytes
    start = shared_base() + S.children_offset
    for done in range(0, children, S.room):
        count = gl.minimum(children - done, S.room)
        for first in range(0, count, S.parts):
            _copy_parts(slot + (done + first + 1) * apart, apart, start + first * BYTES, count - first, live, S)
        warp_memory.commit()
        warp_memory.wait(0)
        for first in range(0, count, S.parts):
            values, logs = read_parts(start + first * BYTES, S.parts, S.held_rows, S)
            total = absorb(total, values, gl.where(axis_beside(logs, 0, S.parts) < count - first, logs, -float("inf")))
        warp_memory.converge()
    return total


@gluon.jit
def _merge_blocks(
    total: gl.tuple, live: gl.tensor, segment: Segment, grid: Grid, scratch: gl.tuple, S: gl.constexpr
) -> gl.tuple:
    """The same warp has the same rows in each block, so flags are by warp."""
    LANES: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 1, 32], [1, S.warps, 1], [2, 1, 0])
    flag, lane = scratch[1] + gl.program_id(0) * S.warps + axis(1, S.warps, LANES), axis(2, 32, LANES)
    slot = scratch[0] + gl.program_id(0) * S.slot_floats
    rank, later, apart = segment.before, segment.after, -grid.heads
    while (later > 0) & (rank % (S.children + 1) == 0):
        children = gl.minimum(later, S.children)
        await_flag(flag + (lane + 1) * apart * S.warps, scratch[2], lane < children)
        total = _absorb_children(total, slot, apart * S.slot_floats, children, live, S)
        rank, later, apart = rank // (S.children + 1), later // (S.children + 1), apart * (S.children + 1)
    if segment.before > 0:
        values, logs = as_part(total, 1.0)
        rows = slot + axis_beside(live, 1, S.held_rows) * (S.part_bytes // 4)
        gl.store(rows + axis_beside(live, 2, S.padded), values, live)
        store_column(rows + S.padded, logs, live)
        raise_flag(flag, scratch[2])
    return total


@gluon.jit
def finish_segment(
    results: Results, batch: Batch, segment: Segment, kv_head: gl.tensor, grid: Grid, scratch: gl.tuple, S: gl.constexpr
) -> None:
    total = merge_teams(0, S)
    row = axis_beside(total[2], 1, S.held_rows)
    token, head, live = identify(segment, row, unhoisted(kv_head), S)
    total = _merge_blocks(total, live, segment, grid, scratch, S)
    if segment.before == 0:
        write_results(total, results, (token, head), 0, live, below(segment.request.row, batch.rows), S)
