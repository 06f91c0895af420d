"""From the words of `formats.fragments` to 16-bit A operands, two values to an instruction.

A code is isolated in the low byte of a 16-bit float, and one FMA removes the zero point, exactly.

- In fp16 the high byte is set so that the value is 1024 + code (64 + code for an upper nibble).
- bf16 has no room for that, but with a high byte of 0 it is linear: the value is byte * 2^-133. No bf16 multiplier
  restores it in full, so operands come out too small by `gain`, which the kernel applies to its fp32 sums.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .registers import cut, open_pairs


@dataclass(frozen=True)
class Decoder:
    bits: int
    group_size: int | None
    zero_points: bool
    small_scales: bool  # see `IntFormat`


@gluon.constexpr_function
def gain(dtype: gl.dtype) -> float:
    return 2.0**12 if dtype == gl.bfloat16 else 1.0


@gluon.jit
def cut_words(words: gl.tensor, PARTS: gl.constexpr) -> gl.tuple:
    """[strips, chunks * 128] as stored, to runs of columns that are each [strips, row, lane, word]."""
    STRIPS: gl.constexpr = words.shape[0]
    CHUNKS: gl.constexpr = words.shape[1] // 128
    by_lane = words.reshape([STRIPS, CHUNKS, 8, 4, 4]).permute(0, 2, 3, 1, 4)
    return cut(by_lane.reshape([STRIPS, 8, 4, CHUNKS * 4]), PARTS, 3)


@gluon.jit
def by_row(values: gl.tensor, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """One group's scales or zeros, from their stored order to that of the operand's rows."""
    rows = values.reshape([values.numel // 16, 8, 2]).permute(0, 2, 1)
    return gl.convert_layout(rows.reshape(SHAPE), LAYOUT, assert_trivial=True)


@gluon.jit
def by_column(groups: gl.tuple, COLUMNS: gl.constexpr, A: gl.constexpr) -> gl.tensor:
    """Consecutive groups' scales or zeros, each [strips, 16] as stored, spread over the operand's columns."""
    ROWS: gl.constexpr = groups[0].numel
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, A))[None, :]
    spread = by_row(groups[0], [ROWS], gl.SliceLayout(1, A))[:, None]
    for group in gl.static_range(1, len(groups)):  # the compiler knows each register's group, and selects nothing
        later = by_row(groups[group], [ROWS], gl.SliceLayout(1, A))[:, None]
        spread = gl.where(column // (COLUMNS // len(groups)) == group, later, spread)
    return spread


@gluon.constexpr_function
def _isolate_text(dtype: gl.dtype, bits: int, half: int) -> str:
    high = 0 if dtype == gl.bfloat16 else 0x5400 if bits == 4 and half else 0x6400
    if bits == 8:
        return f"prmt.b32 $0, $1, {high}, {0x5351 if half else 0x5250};"
    return f"lop3.b32 $0, $1, {0x000F000F << 4 * half}, {high * 0x10001}, 0xea;"


@gluon.jit
def _isolate(words: gl.tensor, DTYPE: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    """A pair of codes for each half of the strip."""
    first = gl.inline_asm_elementwise(_isolate_text(DTYPE, BITS, 0), "=r,r", [words], gl.int32, True, 1)
    second = gl.inline_asm_elementwise(_isolate_text(DTYPE, BITS, 1), "=r,r", [words], gl.int32, True, 1)
    return gl.join(first, second)


@gluon.constexpr_function
def _fma_text(dtype: gl.dtype) -> str:
    return f"fma.rn.{'bf16' if dtype == gl.bfloat16 else 'f16'}x2 $0, $1, $2, $3;"


@gluon.jit
def _fma(values: gl.tensor, factor: gl.tensor, addend: gl.tensor) -> gl.tensor:
    """Impure, so that it is not moved above the wait for a wgmma that still reads its registers."""
    return gl.inline_asm_elementwise(
        _fma_text(values.dtype), "=r,r,r,r", [values, factor, addend], values.dtype, False, 2
    )


@gluon.jit
def _scale(values: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Only the product is rounded, even if the operand's type cannot hold the scale."""
    if values.dtype == gl.float16 and scales.dtype != gl.float16:
        return (values.to(gl.float32) * scales.to(gl.float32)).to(gl.float16)
    else:
        high = scales.to(values.dtype)
        rest = gl.full_like(values, -0.0)
        if scales.dtype != values.dtype:  # bf16 has the range for a second, smaller part, which is cheaper than fp32
            rest = _fma(values, (scales.to(gl.float32) - high.to(gl.float32)).to(values.dtype), rest)
        return _fma(values, high, rest)


@gluon.jit
def decode(
    words: gl.tensor, zeros: gl.tuple, scales: gl.tuple, SHAPE: gl.constexpr, A: gl.constexpr, DTYPE: gl.constexpr,
    DECODER: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """(code - zero) * scale / gain for one part from `cut_words`. `zeros` and `scales` hold an operand or none."""
    pairs = _isolate(words, DTYPE, DECODER.bits)
    if DECODER.bits == 4:
        pairs = gl.join(pairs, _isolate(words >> 8, DTYPE, 4))
        pairs = gl.join(pairs, pairs).permute(0, 4, 1, 3, 5, 2, 6)
    else:
        pairs = gl.join(pairs, pairs).permute(0, 4, 1, 3, 2, 5)
    pairs = gl.convert_layout(pairs.reshape(SHAPE), A, assert_trivial=True)
    codes = open_pairs(pairs, DTYPE)

    ROWS: gl.constexpr = gl.SliceLayout(len(SHAPE) - 1, A)
    row = gl.arange(0, SHAPE[len(SHAPE) - 2], ROWS if len(SHAPE) == 2 else gl.SliceLayout(0, ROWS))
    row = (row if len(SHAPE) == 2 else row[None, :]).expand_dims(-1)
    nibble = gl.where((row & 8 != 0) & (DECODER.bits == 4), 1 / 16, 1.0)
    zero = zeros[0].to(gl.int16) if len(zeros) else gl.full_like(nibble, 1 << DECODER.bits - 1, dtype=gl.int16)
    if DTYPE == gl.bfloat16:  # the zero point is read as a float in the same way as the codes
        UNIT: gl.constexpr = 2.0**133 / gain(DTYPE)
        factor, addend = (
            (nibble * UNIT).to(DTYPE),
            zero.to(DTYPE, bitcast=True) * gl.full_like(nibble, -UNIT, dtype=DTYPE),
        )
    else:
        factor = gl.full_like(nibble, 1, dtype=DTYPE)
        addend = (1024 - 1024 * nibble).to(DTYPE) - (zero | 0x6400).to(DTYPE, bitcast=True)

    if len(scales) == 0:
        return _fma(codes, factor, addend)
    elif DTYPE == gl.bfloat16 and scales[0].dtype == DTYPE and DECODER.small_scales and len(zeros) == 0:
        return _fma(codes, factor * scales[0], addend * scales[0])  # exact, as both are powers of two
    else:
        return _scale(_fma(codes, factor, addend), scales[0])
