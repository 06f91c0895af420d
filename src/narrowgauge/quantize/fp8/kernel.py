"""The FP8 quantiser. A block of the grid takes one tile, or sweeps a row that is longer than that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.views import cell


@gluon.constexpr_function
def _layout(columns: int, warps: int) -> gl.BlockedLayout:
    lanes = min(columns // 8, 32)
    across = min(columns // (8 * lanes), warps)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.jit
def _load(
    x: View, matrix: gl.tensor, rows: gl.tensor, columns: gl.tensor, size: gl.tuple, S: gl.constexpr
) -> gl.tensor:
    pointers = cell(x, (matrix, rows)) + columns if S.aligned else cell(x, (matrix, rows, columns))
    return gl.load(pointers, (rows < size[0]) & (columns < size[1]), 0).to(gl.float32)


@gluon.jit
def _magnitude_bits(values: gl.tensor) -> gl.tensor:
    """As integers, whose maximum keeps a NaN."""
    return values.to(gl.int32, bitcast=True) & 0x7FFFFFFF


@gluon.jit
def scale_for(largest_bits: gl.tensor, S: gl.constexpr) -> gl.tensor:
    scale = gl.maximum(gl.div_rn(largest_bits.to(gl.float32, bitcast=True), S.largest), 2.0**-126)
    if S.power_of_two:
        scale = (scale.to(gl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(gl.float32, bitcast=True)
    return gl.where(largest_bits < 0x7F800000, scale, float("nan"))


@gluon.jit
def _fma(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """Opaque, so that the signs of zeros stay as they are worked out here."""
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], gl.float32, True, 1)


@gluon.jit
def divide(values: gl.tensor, scale: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Correctly rounded, by a Newton step from a shared reciprocal. Small blocks move up, away from underflow."""
    if S.power_of_two:
        return values * gl.div_rn(1.0, scale)
    else:
        lift = gl.where(scale < 2.0**-60, 2.0**64, 1.0)
        values, scale = values * -lift, scale * lift
        reciprocal = gl.div_rn(-1.0, scale)
        estimate = values * reciprocal
        return _fma(_fma(estimate, scale, values), reciprocal, estimate)


@gluon.jit
def quantize(
    x: View, data: View, scales: View, largest: View, size: gl.tuple, shifts: gl.tuple, S: gl.constexpr
) -> None:  # fmt: skip
    """`shifts` lead from a row and a column to their block. Blocks' `largest` magnitudes may be given."""
    LAYOUT: gl.constexpr = _layout(S.columns, S.warps)
    DTYPE: gl.constexpr = data.start.dtype.element_ty
    admit_next_kernel(S.overlap)
    across, down = 1 if S.sweeps else gl.cdiv(size[1], S.columns), gl.cdiv(size[0], S.rows)
    band, first = gl.program_id(0) // across, gl.program_id(0) % across * S.columns
    matrix, row = band // down, band % down * S.rows + gl.arange(0, S.rows, gl.SliceLayout(1, LAYOUT))
    rows, columns = row[:, None], first + gl.arange(0, S.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    place = matrix, row >> shifts[0], first >> shifts[1]
    await_previous_kernel(S.overlap)
    values = _load(x, matrix, rows, columns, size, S)
    if len(largest):
        bits = _magnitude_bits(gl.load(cell(largest, place), row < size[0], 0))
    else:
        magnitudes = _magnitude_bits(values)
        if S.sweeps:
            for offset in range(S.columns, size[1], S.columns):
                magnitudes = gl.maximum(magnitudes, _magnitude_bits(_load(x, matrix, rows, columns + offset, size, S)))
        bits = gl.zeros_like(row) + (gl.max(magnitudes) if S.scale_rows > 1 else gl.max(magnitudes, 1))
    scale = scale_for(bits, S)
    starts = (row == place[1] << shifts[0]) & (first == place[2] << shifts[1])
    gl.store(cell(scales, place), scale, starts & (row < size[0]))
    pointers = cell(data, (matrix, rows)) + columns
    gl.store(pointers, divide(values, scale[:, None], S).to(DTYPE), (rows < size[0]) & (columns < size[1]))
    if S.sweeps:
        for offset in range(S.columns, size[1], S.columns):
            values = _load(x, matrix, rows, columns + offset, size, S)
            gl.store(pointers + offset, divide(values, scale[:, None], S).to(DTYPE), columns + offset < size[1])
