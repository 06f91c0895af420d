"""What the FP8 quantisers do with a tile: load it, find its largest magnitudes, and divide it by their scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.ptx import reciprocal
from ...device.views import cell


@gluon.constexpr_function
def tile_layout(columns: int, vector: int, warps: int) -> gl.BlockedLayout:
    lanes = min(columns // vector, 32)
    across = min(columns // (vector * lanes), warps)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.jit
def load_tile(
    x: View, corner: gl.tuple, size: gl.tuple, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """`corner` is a matrix, a row and a column. Past the `size` come zeros."""
    rows = corner[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = corner[2] + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = cell(x, (corner[0], rows)) + columns if S.aligned else cell(x, (corner[0], rows, columns))
    return gl.load(pointers, (rows < size[0]) & (columns < size[1]), 0)


@gluon.constexpr_function
def _larger_text(dtype: gl.dtype) -> str:
    kind = {"fp32": "f32", "fp16": "f16x2", "bf16": "bf16x2"}[dtype.name]
    return f"max.NaN.xorsign.abs.{kind} $0, $1, $2;"


@gluon.jit
def larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """In magnitude, with any sign. A NaN counts as the largest."""
    PACK: gl.constexpr = 32 // a.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise(_larger_text(a.dtype), "=r,r,r", [a, b], a.dtype, True, PACK)


@gluon.jit
def folded(values: gl.tensor, VECTOR: gl.constexpr) -> gl.tensor:
    """Each thread's neighbours down to two in fp32. Widening them all would double the registers that they wait in."""
    if VECTOR == 2:
        return values.to(gl.float32)
    else:
        ROWS: gl.constexpr = values.shape[0]
        COLUMNS: gl.constexpr = values.shape[1]
        first, second = gl.split(values.reshape([ROWS, COLUMNS // VECTOR, 2, VECTOR // 2]).permute(0, 1, 3, 2))
        return folded(larger(first, second).reshape([ROWS, COLUMNS // 2]), VECTOR // 2)


@gluon.jit
def largest_along(values: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.abs(gl.reduce(values, AXIS, larger))


@gluon.jit
def raise_largest(place: gl.tensor, values: gl.tensor, S: gl.constexpr) -> None:
    """For a block that spans tiles. Magnitudes' bits are ordered as they are, with NaN on top."""
    bits = largest_along(folded(values, S.vector), None).to(gl.int32, bitcast=True)
    gl.atomic_max(place.to(gl.pointer_type(gl.int32)), bits & 0x7FFFFFFF, sem="relaxed")


@gluon.jit
def scale_for(largest: gl.tensor, S: gl.constexpr) -> gl.tensor:
    if S.power_of_two:  # the largest code is 1.75 times a power of two, so any larger fraction carries
        bits = (largest.to(gl.int32, bitcast=True) + 0x1FFFFF & 0x7F800000) - ((8 if S.largest == 448 else 15) << 23)
        scale = gl.maximum(bits, 1 << 23).to(gl.float32, bitcast=True)
    else:
        scale = gl.maximum(gl.div_rn(largest, S.largest), 2.0**-126)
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
        return values * reciprocal(scale)
    else:
        lift = gl.where(scale < 2.0**-60, 2.0**64, 1.0)
        values, scale = values * -lift, scale * lift
        inverse = gl.div_rn(-1.0, scale)
        estimate = values * inverse
        return _fma(_fma(estimate, scale, values), inverse, estimate)
