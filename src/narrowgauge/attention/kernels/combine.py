"""The kernel that merges the parts of MLA's split tiles. Only the device knows which those are, from the notes.

A warp takes a *strip* of a row: the more parts a tile has, the narrower, so that all its loads are in flight at once.
An *item* is a strip for each warp of a block.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.merge import absorb, empty_total
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.sums import running_sum
from ...device.views import axis, load_column
from .arguments import Results
from .parts import find_part, read_notes
from .results import write_results


@gluon.jit
def _combine_strips(
    slots: gl.tensor, results: Results, heads: gl.tensor, tile: gl.tuple, SHAPE: gl.constexpr, S: gl.constexpr
) -> None:
    rank, item, parts, rows, first_query = tile
    PARTS: gl.constexpr = S.depths[SHAPE]
    WIDTH: gl.constexpr = S.widths[SHAPE]
    LANES: gl.constexpr = min(WIDTH // 8, 32)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [32 // LANES, 1, LANES], [1, S.warps, 1], [2, 1, 0])
    strip = item * S.warps + axis(1, S.warps, LAYOUT)
    row, first_channel = strip // (S.padded // WIDTH), strip % (S.padded // WIDTH) * WIDTH
    total = empty_total(S.warps, WIDTH, LAYOUT)
    for first in range(0, parts, PARTS):
        part = first + axis(0, PARTS, LAYOUT)
        starts, numbers = find_part(slots, rank + part * heads, part == 0, row, S)
        real = (part < parts) & (row < rows)
        values = gl.load(starts + first_channel + axis(2, WIDTH, LAYOUT), real, 0)
        factors = load_column(numbers + 1, real, 0.0) if S.half_parts else 1.0
        total = absorb(total, values, load_column(numbers, real, -float("inf")), factors)
    query = (first_query + row).to(gl.uint32)
    place = (query // S.group).to(gl.int32), rank % heads * S.group + (query % S.group).to(gl.int32)
    write_results(total, results, place, first_channel, row < rows, True, S)


@gluon.jit
def combine(
    slots: gl.tensor, notes: gl.tensor, results: Results, heads: gl.tensor, blocks: gl.tensor, S: gl.constexpr
) -> None:
    admit_next_kernel(S.overlap)
    await_previous_kernel(S.overlap)
    ranks = gl.arange(0, S.notes, gl.BlockedLayout([S.notes // 32], [32], [S.warps], [0]))
    parts, rows, _ = read_notes(notes + ranks, ranks < blocks)
    strips = rows * (S.padded // S.widths[0])
    for shape in gl.static_range(1, len(S.depths)):
        strips = gl.where(parts > S.reaches[shape - 1], rows * (S.padded // S.widths[shape]), strips)
    items = gl.cdiv(strips, S.warps)
    ends = running_sum(items)
    for item in range(gl.program_id(0), gl.sum(items), gl.num_programs(0)):
        rank = gl.sum((ends <= item).to(gl.int32))
        tile = (rank, item - gl.max(gl.where(ends <= item, ends, 0))) + read_notes(notes + rank, True)
        for shape in gl.static_range(len(S.depths)):
            if (shape == 0 or tile[2] > S.reaches[shape - 1]) and tile[2] <= S.reaches[shape]:
                _combine_strips(slots, results, heads, tile, shape, S)
