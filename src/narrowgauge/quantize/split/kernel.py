"""The kernel of `split_quantize`. A block reads 128 x 128 values of one expert, and writes them both ways."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import Groups, View
from ...device.groups import find_group, write_counts
from ...device.overlap import admit_next_kernel, await_previous_kernel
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
    row, columns = gl.arange(0, 128, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    if len(shared):
        scale = gl.full_like(row, 1, dtype=gl.float32) * shared[0]
    else:
        scale = gl.convert_layout(_scale(largest_along(folded(values, S.vector), 1), floor, S), row.type.layout)
    gl.store(cell(copy.scales, (corner[0], corner[1] + row, block)), scale, row < size[0])
    pointers = cell(copy.data, (corner[0], corner[1] + row[:, None])) + corner[2] + columns
    codes = divide(values, scale[:, None], S).to(copy.data.start.dtype.element_ty)
    gl.store(pointers, codes, (row < size[0])[:, None] & (columns < gl.cdiv(size[1], 16) * 16))


@gluon.jit
def split(
    table: gl.tuple, x: View, groups: Groups, width: gl.tensor, floor: gl.tensor, largest: View, rowwise: Copy,
    columnwise: Copy, S: gl.constexpr,
) -> None:  # fmt: skip
    """A `table` has the counts, and then the addresses of `separate` tensors.

    Each expert's `largest` magnitude may be given. Without any copy to write, this finds it.
    """
    LAYOUT: gl.constexpr = tile_layout(128, S.vector, S.warps)
    admit_next_kernel(S.overlap)
    across = gl.cdiv(width, 128)
    tile, block = (
        gl.program_id(0) // (across * S.band) * S.band + gl.program_id(0) % S.band,
        gl.program_id(0) // S.band % across,
    )
    await_previous_kernel(S.overlap)
    if len(table):
        words = find_table("split", table)
        groups = Groups(View(words.to(gl.pointer_type(gl.int32)), (1,)), *groups[1:])
    if gl.program_id(0) == 0:
        if len(rowwise):
            write_counts(groups, rowwise.counts, S.packed)
        if len(columnwise):
            write_counts(groups, columnwise.counts, S.packed)
    group = find_group(groups, tile, 128, S.packed)
    if group.rows > 0:
        within, matrix = 128 * (tile - group.first_tile), 0 if S.packed else group.number
        top, height, first = group.first_row + within, group.rows - within, 128 * block
        if S.separate:
            address = gl.load(words + gl.cdiv(groups.number, 2) + group.number)
            x = View(gl.multiple_of(address.to(x.start.dtype), 16), x.strides)
        corner = matrix, within if S.separate else top, first
        values = load_tile(x, corner, (corner[1] + height, width), 128, 128, LAYOUT, S)
        shared: gl.tuple = ()
        if len(rowwise) + len(columnwise) == 0:
            raise_largest(cell(largest, (group.number,)), values, S)
        elif len(largest):
            shared = (_scale(gl.load(cell(largest, (group.number,))), floor, S),)
        elif S.tiles:
            shared = (_scale(largest_along(folded(values, S.vector), None), floor, S),)
        if len(rowwise):
            _write(values, shared, floor, rowwise, (matrix, top, first), (height, width - first), block, S)
        if len(columnwise):
            turned, size = gl.convert_layout(values.permute(1, 0), LAYOUT), (width - first, gl.cdiv(height, 32) * 32)
            place = matrix, first, 32 * group.first_sector + within
            _write(turned, shared, floor, columnwise, place, size, tile if S.packed else within // 128, S)
