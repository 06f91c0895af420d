"""Which group a tile of tokens belongs to. Groups' tiles are numbered end to end, and counts may be garbage.

*Packed* groups follow one another along the rows, and are cut off where those end. Others each have their own `rows`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .arguments import Groups
from .overlap import await_previous_kernel
from .sums import running_sum
from .views import below, cell


class Group(NamedTuple):
    number: Any
    first_tile: Any
    first_row: Any
    rows: Any
    first_sector: Any  # of 32 rows, if each group starts a new one, as in a column-wise copy


@gluon.jit
def _add_rows(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.minimum(a + b, (1 << 30) - 1)


@gluon.jit
def read_count(groups: Groups, group: gl.tensor) -> gl.tensor:
    count = gl.load(cell(groups.counts, (group,)), group < groups.number, 0)
    return gl.minimum(gl.maximum(count, 0), groups.rows).to(gl.int32)


@gluon.jit
def _chunk(first: gl.tensor) -> gl.tensor:
    return first + gl.arange(0, 128, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def _read_chunk(groups: Groups, first: gl.tensor, row: gl.tensor, PACKED: gl.constexpr) -> gl.tuple:
    """The counts of 128 groups that start at `row`. Each warp holds them all, so that summing takes no barrier."""
    counts = read_count(groups, _chunk(first))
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
def write_counts(groups: Groups, target: gl.tensor, PACKED: gl.constexpr) -> None:
    """As they are read here, within bounds."""
    rows = 0
    for first in range(0, groups.number, 128):
        index = _chunk(first)
        counts = _read_chunk(groups, first, rows, PACKED) if len(groups.counts) else gl.zeros_like(index) + groups.rows
        gl.store(target + index, counts, index < groups.number)
        rows += gl.sum(counts)


@gluon.jit
def await_groups(groups: Groups, OVERLAP: gl.constexpr) -> None:
    if len(groups.counts) + len(groups.owners) + len(groups.depths) > 0 and groups.fresh != 0:
        await_previous_kernel(OVERLAP)


@gluon.jit
def find_group(
    groups: Groups, wanted: gl.tensor, TOKENS: gl.constexpr, PACKED: gl.constexpr, BY_INDEX: gl.constexpr = False
) -> Group:
    """That of the `wanted` token tile, or the one of that index. Past the last, it has no rows."""
    zero = gl.to_tensor(0)
    if len(groups.owners):
        owner = gl.load(cell(groups.owners, (wanted,)))
        return Group(owner.to(gl.int32), wanted, wanted, below(owner, groups.number).to(gl.int32), zero)
    elif not len(groups.counts):
        each = gl.cdiv(groups.rows, TOKENS)
        group = wanted // each
        return Group(group, group * each, zero, gl.where(group < groups.number, groups.rows, 0), zero)
    else:
        group, start, row, count, sector, first = 0, 0, 0, 0, 0, 0
        while (group == first) & (first < groups.number):
            counts = _read_chunk(groups, first, row, PACKED)
            tiles = gl.cdiv(counts, TOKENS)
            ends = _chunk(first) + 1 if BY_INDEX else start + running_sum(tiles)
            passed = ends <= wanted
            count = gl.sum(gl.where(~passed & (ends - (1 if BY_INDEX else tiles) <= wanted), counts, 0))
            group += gl.sum(passed.to(gl.int32))
            start += gl.sum(gl.where(passed, tiles, 0))
            if PACKED:
                row += gl.sum(gl.where(passed, counts, 0))
                sector += gl.sum(gl.where(passed, gl.cdiv(counts, 32), 0))
            first += 128
        return Group(group, start, row, count, sector)


@gluon.jit
def tile_rows(group: Group, token_tile: gl.tensor, TOKENS: gl.constexpr) -> gl.tuple:
    """The first and the end."""
    token = group.first_row + (token_tile - group.first_tile) * TOKENS
    return token, gl.minimum(token + TOKENS, group.first_row + group.rows)
