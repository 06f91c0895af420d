"""Which tokens a block attends to. Every block works this out for itself, so nothing is planned on the host.

A *unit* is a row of the batch or, in the launch over shared prefixes, a group of rows. Its queries are cut into tiles,
and each tile goes over its cached tokens in steps. All steps are laid end to end and cut into equal *runs*, and a run
has one block for each KV head, so that those read the same pages at the same time. Idle steps follow each tile, to
charge for starting and finishing it. The part of a run in one tile is a *segment*.

With packed queries there is a further unit at either end, without cached tokens, for the queries outside all rows.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.ptx import unhoisted
from ...device.schedule import block_rank
from ...device.sums import running_sum
from .arguments import Batch, Grid
from .rows import Request, Row, as_group, as_request, read_request, read_row, read_sharers, total_length, window_start


class Unit(NamedTuple):
    request: Any
    begin: Any  # the first cached token that any query sees
    steps: Any
    tiles: Any


class Run(NamedTuple):
    size: Any
    at: Any  # the next step
    stop: Any
    unit: Any  # which holds that step
    unit_start: Any


class Segment(NamedTuple):
    request: Any  # whose length says what to read
    begin: Any
    end: Any  # of the unit's tokens, which in a prefix may be more
    tile: Any
    first: Any  # these three are steps of the tile
    last: Any
    run_end: Any
    before: Any  # how many other blocks have earlier steps of the tile
    after: Any


@gluon.jit
def count_units(batch: Batch, S: gl.constexpr) -> gl.tensor:
    return (batch.rows // batch.sharers if S.prefix else batch.rows) + (2 if len(batch.q_offsets) else 0)


@gluon.jit
def read_unit(batch: Batch, unit: gl.tensor, S: gl.constexpr) -> Row:
    span = batch.sharers if S.prefix else 1
    return read_row(batch, (unit - 1 if len(batch.q_offsets) else unit) * span, span)


@gluon.jit
def read_chunk(batch: Batch, first: gl.tensor, S: gl.constexpr) -> Row:
    """Each warp holds all of it, so that summing over it takes no barrier."""
    unit = first + gl.arange(0, S.chunk, gl.BlockedLayout([S.chunk // 32], [32], [S.warps], [0]))
    return read_unit(batch, gl.minimum(unit, count_units(batch, S)), S)


@gluon.jit
def _begin_of_prefix(batch: Batch, group: Request, S: gl.constexpr) -> gl.tensor:
    """Pages behind every row's window may be gone."""
    begin = group.length
    for sharer in range(batch.sharers):
        one = read_request(batch, group.row + sharer, S)
        start = window_start(batch, one.length - one.count)
        begin = gl.where((one.length > 0) & (one.count > 0), gl.minimum(begin, start), begin)
    return begin


@gluon.jit
def as_unit(batch: Batch, row: Row, S: gl.constexpr) -> Unit:
    if S.prefix:
        request = as_group(batch, row, batch.sharers)
        begin = _begin_of_prefix(batch, request, S) if len(batch.window) else request.length * 0
    else:
        request = as_request(batch, row, S)
        begin = window_start(batch, total_length(request) - request.count)
        if len(row.shared):
            most = request.length - request.count if S.appends else request.length
            begin = gl.maximum(begin, gl.where(request.sound, gl.minimum(row.shared[0], most), 0).to(gl.int32))
    steps = gl.maximum(gl.cdiv(request.length - begin, S.step), 1)
    return Unit(request, begin, steps, gl.cdiv(request.count * S.group, S.rows))


@gluon.jit
def _costs(batch: Batch, chunk: Row, S: gl.constexpr) -> gl.tensor:
    unit = as_unit(batch, chunk, S)
    return unit.tiles.to(gl.int64) * (unit.steps + S.idle_steps)


@gluon.jit
def no_run() -> Run:
    zero = gl.to_tensor(0).to(gl.int64)
    return Run(zero, zero, zero, gl.to_tensor(0), zero)


@gluon.jit
def find_run(batch: Batch, grid: Grid, first_chunk: Row, S: gl.constexpr) -> Run:
    units = S.chunk if S.speculates else count_units(batch, S)
    costs = _costs(batch, first_chunk, S)
    lanes = costs
    for first in range(S.chunk, units, S.chunk):
        lanes += _costs(batch, read_chunk(batch, first, S), S)
    total = gl.sum(lanes) - S.idle_steps
    size = gl.maximum(gl.cdiv(total, grid.runs), 1)
    if S.tail:  # whose parts are so large that it pays to leave tiles whole
        longest = gl.maximum(gl.max(costs), 1)
        whole = gl.cdiv(size, longest) * longest
        size = gl.where(whole - size <= S.idle_steps, whole, size)
    at = block_rank() // grid.heads * size
    unit, start, first = 0, total * 0, 0
    while (unit == first) & (first < units):
        if not S.speculates and first > 0:
            costs = _costs(batch, read_chunk(batch, first, S), S)
        passed = start + running_sum(costs) <= at
        unit += gl.sum(passed.to(gl.int32))
        start += gl.sum(gl.where(passed, costs, 0))
        first += S.chunk
    return Run(size, at, gl.minimum(at + size, total), gl.minimum(unit, count_units(batch, S)), start)


@gluon.jit
def readable_prefix(batch: Batch, leader: gl.tensor, end: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Tokens that no row needs may be unwritten, and those that the first row appends are being written."""
    needed = 0
    for first in range(0, batch.sharers, 32):
        rows = read_sharers(batch, leader, first, S)
        ends = rows.length - rows.count if S.appends else rows.length
        needed = gl.maximum(needed, gl.max(gl.where(rows.count > 0, ends, 0)))
    if S.appends:
        own = read_request(batch, leader, S)
        needed = gl.where((own.count > 0) & (own.length > 0), gl.minimum(needed, own.length - own.count), needed)
    return gl.minimum(gl.maximum(needed, 0), end)


@gluon.jit
def next_segment(batch: Batch, grid: Grid, run: Run, row: Row, S: gl.constexpr) -> gl.tuple:
    """Which may be empty, and the rest of the run."""
    unit = as_unit(batch, row, S)
    period = (unit.steps + S.idle_steps).to(gl.int64)
    tile = ((run.at - run.unit_start) // period).to(gl.int32)
    start = run.unit_start + tile * period
    first = (run.at - start).to(gl.int32)
    run_end = first + gl.minimum(gl.maximum(run.stop - run.at, 0), 1 << 29).to(gl.int32)
    last = gl.where(tile < unit.tiles, gl.minimum(run_end, unit.steps), 0)
    size = gl.minimum(run.size, 1 << 29).to(gl.int32)
    # Worked out now, because the end of a segment is on the critical path and its start may not be.
    before, after = unhoisted(gl.cdiv(first, size)), unhoisted(gl.cdiv(unit.steps - last, size))
    one = unit.request
    length = readable_prefix(batch, one.row, one.length, S) if S.prefix else one.length
    request = Request(one.row, one.first, one.count, length, one.sound, one.page_offsets, one.whole)
    segment = Segment(request, unit.begin, one.length, tile, first, last, run_end, before, after)

    done, unit_end = tile + 1 >= unit.tiles, run.unit_start + unit.tiles * period
    at = gl.maximum(run.at, gl.minimum(start + period, unit_end))
    return segment, Run(run.size, at, run.stop, run.unit + done.to(gl.int32), gl.where(done, unit_end, run.unit_start))
