"""The FP8 quantiser. A block of the grid takes one tile, or sweeps a row that is longer than that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.views import cell


@gluon.constexpr_function
def _layout(columns: int, vector: int, warps: int) -> gl.BlockedLayout:
    lanes = min(columns // vector, 32)
    across = min(columns // (vector * lanes), warps)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.jit
def _load(
    x: View, matrix: gl.tensor, rows: gl.tensor, columns: gl.tensor, size: gl.tuple, S: gl.constexpr
) -> gl.tensor:
    pointers = cell(x, (matrix, rows)) + columns if S.aligned else cell(x, (matrix, rows, columns))
    return gl.load(pointers, (rows < size[0]) & (columns < size[1]), 0)


@gluon.constexpr_function
def _larger_text(dtype: gl.dtype) -> str:
    kind = {"fp32": "f32", "fp16": "f16x2", "bf16": "bf16x2"}[dtype.name]
    return f"max.NaN.xorsign.abs.{kind} $0, $1, $2;"


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """In magnitude, with any sign. A NaN counts as the largest."""
    PACK: gl.constexpr = 32 // a.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise(_larger_text(a.dtype), "=r,r,r", [a, b], a.dtype, True, PACK)


@gluon.jit
def _folded(values: gl.tensor, VECTOR: gl.constexpr) -> gl.tensor:
    """Each thread's neighbours down to two in fp32. Widening them all would double the registers that they wait in."""
    if VECTOR == 2:
        return values.to(gl.float32)
    else:
        ROWS: gl.constexpr = values.shape[0]
        COLUMNS: gl.constexpr = values.shape[1]
        first, second = gl.split(values.reshape([ROWS, COLUMNS // VECTOR, 2, VECTOR // 2]).permute(0, 1, 3, 2))
        return _folded(_larger(first, second).reshape([ROWS, COLUMNS // 2]), VECTOR // 2)


@gluon.jit
def scale_for(largest: gl.tensor, S: gl.constexpr) -> gl.tensor:
    scale = gl.maximum(gl.div_rn(largest, S.largest), 2.0**-126)
    if S.power_of_two:
        scale = (scale.to(gl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(gl.float32, bitcast=True)
    return gl.where(largest < float("inf"), scale, float("nan"))


@gluon.jit
def _fma(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """Opaque, so that the signs of zeros stay as they are worked out here."""
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], gl.float32, True, 1)


@gluon.jit
def divide(values: gl.tensor, scale: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Correctly rounded, by a Newton step from a shared reciprocal. Small blocks move up, away from underflow."""
    values = values.to(gl.float32)
    if S.power_of_two:
        return values * gl.div_rn(1.0, scale)
    else:
        lift = gl.where(scale < 2.0**-60, 2.0**64, 1.0)
        values, scale = values * -lift, scale * lift
        reciprocal = gl.div_rn(-1.0, scale)
        estimate = values * reciprocal
        return _fma(_fma(estimate, scale, values), reciprocal, estimate)


@gluon.jit
def _find_tile(index: gl.tensor, size: gl.tuple, S: gl.constexpr) -> gl.tuple:
    """Its matrix, its first row and its first column."""
    across, down = 1 if S.sweeps else gl.cdiv(size[1], S.columns), gl.cdiv(size[0], S.rows)
    band = index // across
    return band // down, band % down * S.rows, index % across * S.columns


@gluon.jit
def measure(x: View, largest: View, size: gl.tuple, shifts: gl.tuple, S: gl.constexpr) -> None:
    """Raises the `largest` magnitudes of blocks that span tiles. Their bits are ordered as they are, with NaN on top.

    It runs backwards, so that what it read last is still in L2 when `quantize` starts.
    """
    LAYOUT: gl.constexpr = _layout(S.columns, S.vector, S.warps)
    admit_next_kernel(S.overlap)
    matrix, top, first = _find_tile(gl.num_programs(0) - 1 - gl.program_id(0), size, S)
    rows = top + gl.arange(0, S.rows, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = first + gl.arange(0, S.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    await_previous_kernel(S.overlap)
    found = gl.reduce(_folded(_load(x, matrix, rows, columns, size, S), S.vector), None, _larger)
    place = cell(largest, (matrix, top >> shifts[0], first >> shifts[1])).to(gl.pointer_type(gl.int32))
    gl.atomic_max(place, found.to(gl.int32, bitcast=True) & 0x7FFFFFFF, sem="relaxed")


@gluon.jit
def quantize(
    x: View, data: View, scales: View, largest: View, size: gl.tuple, shifts: gl.tuple, S: gl.constexpr
) -> None:  # fmt: skip
    """`shifts` lead from a row and a column to their block. Blocks' `largest` magnitudes may be given."""
    LAYOUT: gl.constexpr = _layout(S.columns, S.vector, S.warps)
    DTYPE: gl.constexpr = data.start.dtype.element_ty
    admit_next_kernel(S.overlap)
    matrix, top, first = _find_tile(gl.program_id(0), size, S)
    row = top + gl.arange(0, S.rows, gl.SliceLayout(1, LAYOUT))
    rows, columns = row[:, None], first + gl.arange(0, S.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    place = matrix, row >> shifts[0], first >> shifts[1]
    await_previous_kernel(S.overlap)
    values = _load(x, matrix, rows, columns, size, S)
    if len(largest):
        scale = scale_for(gl.load(cell(largest, place), row < size[0], 0), S)
    else:
        folded = _folded(values, S.vector)
        if S.sweeps:
            for offset in range(S.columns, size[1], S.columns):
                folded = _larger(folded, _folded(_load(x, matrix, rows, columns + offset, size, S), S.vector))
        if S.scale_rows > 1:
            scale = gl.full_like(row, 1, dtype=gl.float32) * scale_for(gl.abs(gl.reduce(folded, None, _larger)), S)
        else:
            scale = gl.convert_layout(scale_for(gl.abs(gl.reduce(folded, 1, _larger)), S), row.type.layout)
    starts = (row == place[1] << shifts[0]) & (first == place[2] << shifts[1])
    gl.store(cell(scales, place), scale, starts & (row < size[0]))
    pointers = cell(data, (matrix, rows)) + columns
    gl.store(pointers, divide(values, scale[:, None], S).to(DTYPE), (rows < size[0]) & (columns < size[1]))
    if S.sweeps:
        for offset in range(S.columns, size[1], S.columns):
            values = _load(x, matrix, rows, columns + offset, size, S)
            gl.store(pointers + offset, divide(values, scale[:, None], S).to(DTYPE), columns + offset < size[1])
