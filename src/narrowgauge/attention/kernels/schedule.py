"""Which tokens a block attends to. Every block works this out for itself, so nothing is planned on the host.

A *unit* is a row of the batch or, in the launch over shared prefixes, a group of rows. Its queries are cut into tiles,
and each tile goes over its cached tokens in steps. All steps are laid end to end and cut into equal *runs*, and a run
has one block for each KV head, so that those read the same pages at the same time. Idle steps follow each tile, to
charge for starting and finishing it.

With packed queries there is a further unit at either end, without cached tokens, for the queries outside all rows.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.views import below, cell
from .arguments import Batch, Grid


class Request(NamedTuple):
    row: Any
    first: Any  # of its tokens in q
    count: Any
    length: Any  # 0 unless it is sound
    sound: Any


class Unit(NamedTuple):
    request: Any  # for a group: its first row, all its tokens, and the prefix's length
    begin: Any  # the first cached token that any query sees
    steps: Any
    tiles: Any


@gluon.jit
def first_token(batch: Batch, row: gl.tensor) -> gl.tensor:
    if len(batch.q_offsets):
        given = gl.load(cell(batch.q_offsets, (row,)), below(row, batch.rows + 1), 0)
        return gl.where(row > batch.rows, batch.tokens, gl.minimum(gl.maximum(given, 0), batch.tokens).to(gl.int32))
    else:
        return gl.minimum(row, batch.rows) * batch.most_new


@gluon.jit
def _request(batch: Batch, row: gl.tensor, rows: gl.tensor, length: gl.tensor) -> Request:
    first = first_token(batch, row)
    sound = below(length, batch.capacity + 1)
    count = gl.maximum(first_token(batch, row + rows) - first, 0)
    return Request(row, first, count, gl.where(sound, length, 0).to(gl.int32), sound)


@gluon.jit
def read_request(batch: Batch, row: gl.tensor) -> Request:
    real = below(row, batch.rows)
    length = gl.load(cell(batch.lengths, (row,)), real, 0)
    if len(batch.q_offsets) and len(batch.mask):
        length = gl.where(real & (first_token(batch, row + 1) - first_token(batch, row) > batch.most_new), -1, length)
    if len(batch.page_lists):
        offsets, page_size = batch.page_lists
        pages = gl.load(cell(offsets, (row + 1,)), real, 0).to(gl.int64) - gl.load(cell(offsets, (row,)), real, 0)
        length = gl.where(length <= gl.maximum(pages, 0) * page_size, length, -1)
    if len(batch.shared_lengths):
        length = gl.where(below(_shared_length(batch, row), batch.capacity + 1), length, -1)
    return _request(batch, row, 1, length)


@gluon.jit
def _shared_length(batch: Batch, row: gl.tensor) -> gl.tensor:
    return gl.load(cell(batch.shared_lengths, (row // batch.sharers,)), below(row, batch.rows), 0)


@gluon.jit
def window_start(batch: Batch, position: gl.tensor) -> gl.tensor:
    return gl.maximum(position + 1 - batch.window[0], 0) if len(batch.window) else position * 0


@gluon.jit
def read_unit(batch: Batch, index: gl.tensor, S: gl.constexpr) -> Unit:
    row = index - 1 if len(batch.q_offsets) else index
    if S.prefix:
        row *= batch.sharers
        request = _request(batch, row, batch.sharers, _shared_length(batch, row))
        begin = request.length if len(batch.window) else row * 0
        if len(batch.window):  # pages behind every window may be gone
            for sharer in range(batch.sharers):
                one = read_request(batch, row + sharer)
                start = window_start(batch, one.length - one.count)
                begin = gl.where((one.length > 0) & (one.count > 0), gl.minimum(begin, start), begin)
    else:
        request = read_request(batch, row)
        begin = window_start(batch, request.length - request.count)
        if len(batch.shared_lengths):
            most = request.length - request.count if S.appends else request.length
            begin = gl.maximum(begin, gl.minimum(_shared_length(batch, row), most).to(gl.int32) * request.sound)
    steps = gl.maximum(gl.cdiv(request.length - begin, S.step), 1)
    return Unit(request, begin, steps, gl.cdiv(request.count * S.group, S.rows))


@gluon.jit
def count_units(batch: Batch, S: gl.constexpr) -> gl.tensor:
    return (batch.rows // batch.sharers if S.prefix else batch.rows) + (2 if len(batch.q_offsets) else 0)


@gluon.jit
def read_costs(batch: Batch, first: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Of a chunk of units. Each warp holds them all, so that summing them takes no barrier."""
    index = first + gl.arange(0, S.chunk, gl.BlockedLayout([S.chunk // 32], [32], [S.warps], [0]))
    unit = read_unit(batch, gl.minimum(index, count_units(batch, S)), S)
    return unit.tiles.to(gl.int64) * (unit.steps + S.idle_steps)


@gluon.jit
def run_rank(grid: Grid) -> gl.tensor:
    """Reversed, so that a block only ever waits for blocks that were started before it."""
    return grid.runs - 1 - gl.program_id(0) // grid.heads


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def find_run(batch: Batch, grid: Grid, costs: gl.tensor, units: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """From the first chunk's costs: a run's size, this one's start and end, its first unit, and that unit's start."""
    lanes = costs
    for first in range(S.chunk, units, S.chunk):
        lanes += read_costs(batch, first, S)
    total = gl.sum(lanes) - S.idle_steps
    share = gl.maximum(gl.cdiv(total, grid.runs), 1)
    at = run_rank(grid) * share
    index, start, first = 0, total * 0, 0
    while (index == first) & (first < units):
        if first > 0:
            costs = read_costs(batch, first, S)
        passed = start + gl.associative_scan(costs, 0, _add) <= at
        index += gl.sum(passed.to(gl.int32))
        start += gl.sum(gl.where(passed, costs, 0))
        first += S.chunk
    return share, at, gl.minimum(at + share, total), gl.minimum(index, count_units(batch, S)), start


@gluon.jit
def tile_and_step(unit: Unit, offset: gl.tensor, S: gl.constexpr) -> gl.tuple:
    tile = offset // (unit.steps + S.idle_steps)
    return tile.to(gl.int32), (offset - tile * (unit.steps + S.idle_steps)).to(gl.int32)
