"""The kernel of `split_quantize`. A block reads 128 x 128 values of one expert at a time, and writes them both ways."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import Groups, View
from ...device.groups import Group, find_group, write_counts
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.ptx import unhoisted
from ...device.upload import find_table
from ...device.views import cell
from ..fp8.scaling import divide, folded, largest_along, load_tile, raise_largest, scale_for, tile_layout


class Copy(NamedTuple):
    data: Any  # these two are [matrix, row, column]
    scales: Any
    counts: Any


@gluon.jit
def _scale(largest: gl.tensor, floor: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return scale_for(gl.where(largest < floor, floor, largest), S)


@gluon.jit
def _write(
    values: gl.tensor, shared: gl.tuple, floor: gl.tensor, copy: Copy, corner: gl.tuple, size: gl.tuple,
    block: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """With a scale for each row, unless they have a `shared` one. The tile's width is rounded up to 16."""
    LAYOUT: gl.constexpr = values.type.layout
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    if len(shared):
        scale = gl.full_like(row, 1, dtype=gl.float32) * shared[0]
    else:
        scale = gl.convert_layout(_scale(largest_along(folded(values, S.vector), 1), floor, S), row.type.layout)
    gl.store(cell(copy.scales, (corner[0], corner[1] + row, block)), scale, row < size[0])
    pointers = cell(copy.data, (corner[0], corner[1] + row[:, None])) + corner[2] + columns
    codes = divide(values, scale[:, None], S).to(copy.data.start.dtype.element_ty)
    gl.store(pointers, codes, (row < size[0])[:, None] & (columns < gl.cdiv(size[1], 16) * 16))


@gluon.jit
def _split_rows(
    x: View, group: Group, tile: gl.tensor, columns: gl.tuple, floor: gl.tensor, largest: View, rowwise: Copy,
    columnwise: Copy, ROWS: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """A tile of at most so many ROWS, from the first of the `columns` to their end."""
    matrix = 0 if S.packed else group.number
    for first in range(columns[0], columns[1], 128):
        within = 128 * unhoisted(tile - group.first_tile)
        top, height, width = group.first_row + within, group.rows - within, columns[1] - first
        corner = matrix, within if S.separate else top, gl.multiple_of(first, 128)
        values = load_tile(
            x, corner, (corner[1] + height, columns[1]), ROWS, 128, tile_layout(128, S.vector, S.warps), S
        )
        shared: gl.tuple = ()
        if len(rowwise) + len(columnwise) == 0:
            raise_largest(cell(largest, (group.number,)), values, S)
        elif len(largest):
            shared = (_scale(gl.load(cell(largest, (group.number,))), floor, S),)
        elif S.tiles:
            shared = (_scale(largest_along(folded(values, S.vector), None), floor, S),)
        if len(rowwise):
            _write(values, shared, floor, rowwise, (matrix, top, corner[2]), (height, width), first // 128, S)
        if len(columnwise):
            turned = gl.convert_layout(values.permute(1, 0), tile_layout(ROWS, S.vector, S.warps))
            place, size = (
                (matrix, first, 32 * group.first_sector + within),
                (width, gl.cdiv(height, 32) * 32),
            )
            _write(turned, shared, floor, columnwise, place, size, tile if S.packed else within // 128, S)


@gluon.jit
def split(
    table: gl.tuple, x: View, groups: Groups, width: gl.tensor, span: gl.tensor, floor: gl.tensor, largest: View,
    rowwise: Copy, columnwise: Copy, S: gl.constexpr,
) -> None:  # fmt: skip
    """A `table` has the counts, and then the addresses of `separate` tensors. A block takes a `span` of columns.

    Each expert's `largest` magnitude may be given. Without any copy to write, this finds it.
    """
    admit_next_kernel(S.overlap)
    across = gl.cdiv(width, span)
    tile, first = gl.program_id(0) // across, gl.program_id(0) % across * span
    await_previous_kernel(S.overlap and not S.beside)
    if len(table):
        words = find_table("split", table)
        groups = Groups(View(words.to(gl.pointer_type(gl.uint16 if S.short_counts else gl.int32)), (1,)), *groups[1:])
    if gl.program_id(0) == 0:
        if len(rowwise):
            write_counts(groups, rowwise.counts, S.packed)
        if len(columnwise):
            write_counts(groups, columnwise.counts, S.packed)
    group = find_group(groups, tile, 128, S.packed)
    if group.rows > 0:
        if S.separate:
            address = gl.load(words + gl.cdiv(groups.number, 4 if S.short_counts else 2) + group.number)
            x = View(gl.multiple_of(address.to(x.start.dtype), 16), x.strides)
        columns = first, gl.minimum(first + span, width)
        if S.packed and group.rows - 128 * (tile - group.first_tile) <= 32:  # with many experts, most tiles are short
            _split_rows(x, group, tile, columns, floor, largest, rowwise, columnwise, 32, S)
        else:
            _split_rows(x, group, tile, columns, floor, largest, rowwise, columnwise, 128, S)
    if S.beside and gl.program_id(0) == gl.num_programs(0) - 1:  # so that the next kernel waits for both
        await_previous_kernel(S.overlap)
