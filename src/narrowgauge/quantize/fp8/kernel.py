"""The FP8 quantiser. A block of the grid takes one tile, or sweeps a row that is longer than that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.views import cell
from .scaling import divide, folded, larger, largest_along, load_tile, raise_largest, scale_for, tile_layout


@gluon.jit
def _find_tile(index: gl.tensor, size: gl.tuple, S: gl.constexpr) -> gl.tuple:
    """Its matrix, its first row and its first column."""
    across, down = 1 if S.sweeps else gl.cdiv(size[1], S.columns), gl.cdiv(size[0], S.rows)
    band = index // across
    return band // down, band % down * S.rows, index % across * S.columns


@gluon.jit
def measure(x: View, largest: View, size: gl.tuple, shifts: gl.tuple, S: gl.constexpr) -> None:
    """Raises the `largest` magnitudes of blocks that span tiles.

    It runs backwards, so that what it read last is still in L2 when `quantize` starts.
    """
    LAYOUT: gl.constexpr = tile_layout(S.columns, S.vector, S.warps)
    admit_next_kernel(S.overlap)
    matrix, top, first = _find_tile(gl.num_programs(0) - 1 - gl.program_id(0), size, S)
    await_previous_kernel(S.overlap)
    values = load_tile(x, (matrix, top, first), size, S.rows, S.columns, LAYOUT, S)
    raise_largest(cell(largest, (matrix, top >> shifts[0], first >> shifts[1])), values, S)


@gluon.jit
def quantize(
    x: View, data: View, scales: View, largest: View, size: gl.tuple, shifts: gl.tuple, S: gl.constexpr
) -> None:  # fmt: skip
    """`shifts` lead from a row and a column to their block. Blocks' `largest` magnitudes may be given."""
    LAYOUT: gl.constexpr = tile_layout(S.columns, S.vector, S.warps)
    DTYPE: gl.constexpr = data.start.dtype.element_ty
    admit_next_kernel(S.overlap)
    matrix, top, first = _find_tile(gl.program_id(0), size, S)
    row = top + gl.arange(0, S.rows, gl.SliceLayout(1, LAYOUT))
    rows, columns = row[:, None], first + gl.arange(0, S.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    place = matrix, row >> shifts[0], first >> shifts[1]
    await_previous_kernel(S.overlap)
    values = load_tile(x, (matrix, top, first), size, S.rows, S.columns, LAYOUT, S)
    if len(largest):
        scale = scale_for(gl.load(cell(largest, place), row < size[0], 0), S)
    else:
        most = folded(values, S.vector)
        if S.sweeps:
            for offset in range(S.columns, size[1], S.columns):
                later = load_tile(x, (matrix, top, offset), size, S.rows, S.columns, LAYOUT, S)
                most = larger(most, folded(later, S.vector))
        if S.scale_rows > 1:
            scale = gl.full_like(row, 1, dtype=gl.float32) * scale_for(largest_along(most, None), S)
        else:
            scale = gl.convert_layout(scale_for(largest_along(most, 1), S), row.type.layout)
    starts = (row == place[1] << shifts[0]) & (first == place[2] << shifts[1])
    gl.store(cell(scales, place), scale, starts & (row < size[0]))
    pointers = cell(data, (matrix, rows)) + columns
    gl.store(pointers, divide(values, scale[:, None], S).to(DTYPE), (rows < size[0]) & (columns < size[1]))
    if S.sweeps:
        for offset in range(S.columns, size[1], S.columns):
            values = load_tile(x, (matrix, top, offset), size, S.rows, S.columns, LAYOUT, S)
            gl.store(pointers + offset, divide(values, scale[:, None], S).to(DTYPE), columns + offset < size[1])
