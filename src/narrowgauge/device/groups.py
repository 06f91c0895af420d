"""Which group a tile of tokens belongs to. Groups' tiles are numbered end to end, and counts may be garbage.

*Packed* groups follow one another along the rows, and are cut off where those end. Others each have their own `rows`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .arguments import Groups
from .views import cell


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _add_rows(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.minimum(a + b, (1 << 30) - 1)


@gluon.jit
def read_count(groups: Groups, group: gl.tensor) -> gl.tensor:
    count = gl.load(cell(groups.counts, (group,)), group < groups.number, 0)
    return gl.minimum(gl.maximum(count, 0), groups.rows).to(gl.int32)


@gluon.jit
def _read_chunk(groups: Groups, first: gl.tensor, row: gl.tensor, PACKED: gl.constexpr) -> gl.tuple:
    """The counts of 128 groups that start at `row`. Each warp holds them all, so that summing takes no barrier."""
    counts = read_count(groups, first + gl.arange(0, 128, gl.BlockedLayout([4], [32], [gl.num_warps()], [0])))
    if PACKED:
        starts = row + gl.associative_scan(counts, 0, _add_rows) - counts
        counts = gl.maximum(gl.minimum(counts, groups.rows - starts), 0)
    return counts


@gluon.jit
def count_all(groups: Groups, TOKENS: gl.constexpr, PACKED: gl.constexpr) -> gl.tuple:
    """The token tiles, and the rows of packed groups."""
    tiles, rows = 0, 0
    for first in range(0, groups.number, 128):
        counts = _read_chunk(groups, first, rows, PACKED)
        tiles, rows = tiles + gl.sum(gl.cdiv(counts, TOKENS)), rows + gl.sum(counts)
    return tiles, rows


@gluon.jit
def find_group(groups: Groups, token_tile: gl.tensor, TOKENS: gl.constexpr, PACKED: gl.constexpr) -> gl.tuple:
    """The group, its first token tile, its first row and its count. Past the last tile, the count is 0."""
    if not len(groups.counts):
        each = gl.cdiv(groups.rows, TOKENS)
        group = token_tile // each
        return group, group * each, gl.to_tensor(0), gl.where(group < groups.number, groups.rows, 0)
    else:
        group, start, row, count, first = 0, 0, 0, 0, 0
        while (group == first) & (first < groups.number):
            counts = _read_chunk(groups, first, row, PACKED)
            tiles = gl.cdiv(counts, TOKENS)
            ends = start + gl.associative_scan(tiles, 0, _add)
            passed = ends <= token_tile
            count = gl.sum(gl.where(~passed & (ends - tiles <= token_tile), counts, 0))
            group += gl.sum(passed.to(gl.int32))
            start += gl.sum(gl.where(passed, tiles, 0))
            if PACKED:
                row += gl.sum(gl.where(passed, counts, 0))
            first += 128
        return group, start, row, count
