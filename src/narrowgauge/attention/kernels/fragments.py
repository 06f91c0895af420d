"""A stage's keys, values and scales as MMA operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.ptx import pinned
from ...device.registers import open_pairs, stack
from ...device.views import axis
from .stages import stage_start, swizzled


@gluon.constexpr_function
def _widen_text(fp8: bool, order: int) -> str:
    """Four bytes to two pairs of fp16. `order` picks the bytes of the pairs, as prmt does."""
    if fp8:
        return (
            f"{{ .reg .b16 a, b; .reg .b32 t; prmt.b32 t, $2, 0, {order}; mov.b32 {{a, b}}, t;"
            "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
        )
    # The byte, plus 128, becomes the mantissa of 1024.
    low, high = (0x4040 | order >> shift & 15 | (order >> shift + 4 & 15) << 8 for shift in (0, 8))
    return (
        "{ .reg .b32 t, a, b, base; xor.b32 t, $2, 0x80808080; mov.b32 base, 0x64806480;"
        f"prmt.b32 a, t, 0x64, {low}; prmt.b32 b, t, 0x64, {high}; sub.f16x2 $0, a, base; sub.f16x2 $1, b, base; }}"
    )


@gluon.jit
def _read_words(stage: gl.tensor, SIDE: gl.constexpr, DTYPE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Pairs of 16-bit values, each standing twice: [warp, 8, 4, token tile, 32 bytes, 2, 2, widened pair, 2].

    The two axes before the pairs are ldmatrix's four matrices: for K bytes and then tokens, for V the reverse.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 32, 1], [S.warps, 1, 1], [2, 1, 0])  # [warp, lane, register]
    TILES: gl.constexpr = S.tokens // 16
    SPANS: gl.constexpr = S.vectors // 2
    lane, index = axis(1, 32, LAYOUT), axis(2, TILES * SPANS, LAYOUT)
    upper_tokens, upper_bytes = (lane // 16, lane // 8 % 2) if SIDE else (lane // 8 % 2, lane // 16)
    starts = stage_start(stage, axis(0, S.warps, LAYOUT) // S.team_warps, S) + SIDE * S.side_bytes
    # Only the first four spans meet the swizzle; the rest of an address is a constant.
    near = swizzled(upper_tokens * 8 + lane % 8, index % min(SPANS, 4) * 2 + upper_bytes, S)
    far = index // SPANS * (256 * S.vectors) + index % SPANS // 4 * 128
    words = stack(warp_memory.load_matrices(pinned(starts + near) + far, SIDE == 1))
    if S.itemsize == 1:
        TEXT: gl.constexpr = _widen_text(DTYPE == gl.float8e4nv, 0x3120 if SIDE else 0x3210)
        widened = gl.inline_asm_elementwise(TEXT, "=r,=r,r", [words], (gl.int32, gl.int32), True, 1)
        words = gl.join(widened[0], widened[1])
    return gl.join(words, words).reshape([S.warps, 8, 4, TILES, SPANS, 2, 2, 2 // S.itemsize, 2])


@gluon.jit
def read_keys(
    stage: gl.tensor, CACHE: gl.constexpr, DTYPE: gl.constexpr, A: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """[warp, token, channel]"""
    words = _read_words(stage, 0, CACHE, S).permute(0, 3, 6, 1, 4, 5, 2, 7, 8).reshape([S.warps, S.tokens, S.padded])
    return open_pairs(gl.convert_layout(words, A, assert_trivial=True), DTYPE)


@gluon.jit
def read_values(
    stage: gl.tensor, CACHE: gl.constexpr, DTYPE: gl.constexpr, A: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """[warp, channel, token], with the channels in the order of `value_channels`."""
    words = _read_words(stage, 1, CACHE, S).permute(0, 4, 6, 7, 1, 3, 5, 2, 8).reshape([S.warps, S.padded, S.tokens])
    return open_pairs(gl.convert_layout(words, A, assert_trivial=True), DTYPE)


@gluon.jit
def value_channels(index: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """ldmatrix transposes bytes in pairs, so of 16 one-byte channels the even ones come first."""
    return index // 16 * 16 + index % 8 * 2 + index // 8 % 2 if S.itemsize == 1 else index


@gluon.jit
def read_scales(stage: gl.tensor, SIDE: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """[warp, token, 1]"""
    starts = stage_start(stage, axis(0, S.warps, MMA) // S.team_warps, S) + 2 * S.side_bytes
    return warp_memory.load(starts + 4 * (SIDE * S.tokens + axis(1, S.tokens, MMA)), gl.float32, 1)
