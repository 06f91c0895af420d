"""Plain Triton kernels that decode whole tiles: the input gradient, and the dense weight for cards without wgmma."""

import triton
import triton.language as tl

from ..device.matrix import Matrix


@triton.jit
def _spread(
    plane: Matrix, strips: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Scales or zeros for [half, strip, row, column]."""
    SPAN: tl.constexpr = min(GROUP_SIZE or COLUMNS, COLUMNS)
    group = (0 if GROUP_SIZE is None else column // GROUP_SIZE) + tl.arange(0, COLUMNS // SPAN)
    within = (
        tl.arange(0, 2)[:, None, None, None]
        + 2 * tl.arange(0, 8)[None, None, :, None]
        + 16 * group[None, None, None, :]
    )
    strips = strips[None, :, None, None]
    values = tl.load(plane.start + strips * plane.stride + within, (strips < plane.height) & (within < plane.width), 0)
    spread = values.to(tl.float32)[:, :, :, :, None].broadcast_to(2, strips.shape[1], 8, COLUMNS // SPAN, SPAN)
    return spread.reshape(2, strips.shape[1], 8, COLUMNS)


@triton.jit
def _decode_tile(
    words: Matrix, scales: Matrix, zeros: Matrix, strip: tl.tensor, column: tl.tensor, DECODER: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """fp32 [rows, columns], for the rows that `_features` names."""
    BITS: tl.constexpr = DECODER.bits
    strips = strip + tl.arange(0, S.strips)
    word = tl.multiple_of(column * (BITS // 2), 128) + tl.arange(0, S.columns * BITS // 2)[None, :]
    real = (strips[:, None] < words.height) & (word < words.width)
    packed = tl.load(words.start + strips[:, None] * words.stride + word, real, 0)
    # [strip, chunk, row, lane, word, side, octet, half], as in `formats.fragments`
    fields = (packed[:, :, None] >> BITS * tl.arange(0, 32 // BITS)[None, None, :]) & (1 << BITS) - 1
    fields = fields.reshape(S.strips, S.columns * BITS // 256, 8, 4, 4, 2, 8 // BITS, 2).permute(7, 0, 2, 1, 4, 6, 3, 5)
    # Spliced into the mantissa of 2^23, because converting an integer is slow.
    codes = (fields.reshape(2, S.strips, 8, S.columns) | 0x4B000000).to(tl.float32, bitcast=True)
    zero = _spread(zeros, strips, column, S.columns, DECODER.group_size) if DECODER.zero_points else 1 << BITS - 1
    values = (codes - (zero + 8388608.0)) * _spread(scales, strips, column, S.columns, DECODER.group_size)
    return values.reshape(16 * S.strips, S.columns)


@triton.jit
def _features(strip: tl.tensor, half: tl.tensor, height: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The weight's row behind each of a tile's rows, and whether there is one."""
    index = tl.arange(0, 16 * S.strips)
    second, within = index // (8 * S.strips), 8 * strip + index % (8 * S.strips)
    return second * half + within, within < tl.where(second > 0, height - half, half)


@triton.jit
def dequantize(
    words: Matrix, scales: Matrix, zeros: Matrix, dense: Matrix, half: tl.tensor, DECODER: tl.constexpr, S: tl.constexpr
) -> None:
    across = tl.cdiv(dense.width, S.columns)
    strip, column = tl.program_id(0) // across * S.strips, tl.program_id(0) % across * S.columns
    values = _decode_tile(words, scales, zeros, strip, column, DECODER, S)
    rows, real = _features(strip, half, dense.height, S)
    columns = column + tl.arange(0, S.columns)[None, :]
    tl.store(dense.start + rows[:, None] * dense.stride + columns, values, real[:, None] & (columns < dense.width))


@triton.jit
def input_gradient(
    words: Matrix, scales: Matrix, zeros: Matrix, upstream: Matrix, result: Matrix, half: tl.tensor,
    DECODER: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """result = upstream @ weight."""
    across = tl.cdiv(result.width, S.columns)
    tokens = tl.program_id(0) // across * S.tokens + tl.arange(0, S.tokens)
    column = tl.program_id(0) % across * S.columns
    sums = tl.zeros([S.columns, S.tokens], tl.float32)
    rows = upstream.start + tl.minimum(tokens, upstream.height - 1)[None, :] * upstream.stride
    for strip in range(0, words.height, S.strips):
        features, real = _features(tl.multiple_of(strip, S.strips), half, upstream.width, S)
        gradients = tl.load(rows + features[:, None], real[:, None], 0.0)
        values = _decode_tile(words, scales, zeros, strip, column, DECODER, S)
        sums = tl.dot(values.to(gradients.dtype).T, gradients, sums)
    columns = column + tl.arange(0, S.columns)[:, None]
    stored = (tokens[None, :] < result.height) & (columns < result.width)
    tl.store(result.start + tokens[None, :] * result.stride + columns, sums, stored)
