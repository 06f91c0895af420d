"""From the warps' states to the result, merging in a fixed order: a block's teams, then the blocks that share a tile.

Those blocks form a tree. Its root has the tile's first step and writes the result. Any other block meets the tile
first thing, and leaves one part in its own slot of the scratch memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.flags import await_flag, raise_flag
from ...device.merge import absorb, as_part, cleared, empty_total
from ...device.overlap import await_previous_kernel
from ...device.ptx import pinned, shared_base, unhoisted
from ...device.views import axis, axis_beside, below, cell, load_column, moved, squeezed, store_column
from ...runtime.compat import barrier
from .arguments import Batch, Grid, Results
from .queries import identify, warp_rows
from .schedule import Segment
from .tokens import narrow, row_layout
from .warp_products import value_channels


@gluon.jit
def _split_channels(LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Into what differs between lanes, and the constant for each register."""
    channel, lanes = axis(2, S.padded, LAYOUT), LAYOUT.size_per_thread[2] * (LAYOUT.threads_per_warp[2] - 1)
    return channel & lanes, channel & ~lanes


@gluon.jit
def _read_parts(start: gl.tensor, PARTS: gl.constexpr, APART: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """In shared memory a row's log follows its values."""
    LAYOUT: gl.constexpr = row_layout(S.held_rows, S.padded, S.warps)
    rows, parts = start + axis(1, S.held_rows, LAYOUT) * S.part_bytes, axis(0, PARTS, LAYOUT) * (APART * S.part_bytes)
    lane, register = _split_channels(LAYOUT, S)
    values = warp_memory.load(pinned(rows + 4 * lane) + (parts + 4 * register), gl.float32, LAYOUT.size_per_thread[2])
    return values, warp_memory.load(squeezed(pinned(rows) + (parts + 4 * S.padded)), gl.float32, 1)[:, :, None]


@gluon.jit
def merge_teams(state: gl.tuple, factor: gl.tensor, spoilt: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Over the ring, once every warp has left it. Queries that are `spoilt` become NaN."""
    MMA: gl.constexpr = state[2].type.layout
    values, logs = as_part((state[0], gl.sum(state[1], 1)[:, None, :], state[2]), factor)
    row = axis(0, S.warps, MMA) // S.team_warps * S.part_rows + warp_rows(MMA, S)
    starts, index = shared_base() + row * S.part_bytes, axis(1, S.padded, MMA)
    addresses = pinned(starts + 4 * value_channels(index & 7, S)) + 4 * value_channels(index & -8, S)
    warp_memory.store(addresses, values, True, 1)
    warp_memory.store(starts + 4 * S.padded, gl.where(spoilt, float("nan"), logs), True, 1)
    barrier()
    values, logs = _read_parts(shared_base(), S.teams, S.part_rows, S)
    total = empty_total(S.held_rows, S.padded, row_layout(S.held_rows, S.padded, S.warps))
    return absorb(total, cleared(values, logs), logs)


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
            values, logs = _read_parts(start + first * BYTES, S.parts, S.held_rows, S)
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
def _write_results(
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
    values, logs = as_part(total, 1.0)
    if len(results.out_scale):
        scale = results.out_scale[0] if len(results.out_scale) == 1 else gl.load(results.out_scale.start)
        values = narrow(values, scale, gl.float8e4nv)
    gl.store(cell(results.out, place) + channel, values, real)
    if len(results.lse):
        store_column(cell(results.lse, place), logs * (1 / LOG2_E), live)


@gluon.jit
def finish_segment(
    total: gl.tuple, results: Results, batch: Batch, segment: Segment, kv_head: gl.tensor, grid: Grid,
    scratch: gl.tuple, S: gl.constexpr,
) -> None:  # fmt: skip
    row = axis_beside(total[2], 1, S.held_rows)
    token, head, live = identify(segment, row, unhoisted(kv_head), S)
    total = _merge_blocks(total, live, segment, grid, scratch, S)
    if segment.before == 0:
        _write_results(total, results, (token, head), live, below(segment.request.row, batch.rows), S)
