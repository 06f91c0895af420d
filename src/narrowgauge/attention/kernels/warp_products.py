"""A step's two products by mma.sync. Tokens lie along M and queries along N, which is as short as 8."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...device import warp_memory
from ...device.ptx import pinned
from ...device.registers import open_pairs, stack
from ...device.views import axis
from .halves import widen
from .stages import stage_start, swizzled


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
    starts = stage_start(stage, axis(0, S.warps, LAYOUT) // S.team_warps, S) + SIDE * S.values_offset
    # Only the first four spans meet the swizzle; the rest of an address is a constant.
    near = swizzled(starts, upper_tokens * 8 + lane % 8, index % min(SPANS, 4) * 2 + upper_bytes, S)
    far = index // SPANS * (256 * S.token_lanes) + index % SPANS // 4 * (128 * S.tokens)
    words = stack(warp_memory.load_matrices(pinned(near) + far, SIDE == 1))
    if S.itemsize == 1:
        words = stack(widen(words, DTYPE, 0x3120 if SIDE else 0x3210))
    return gl.join(words, words).reshape([S.warps, 8, 4, TILES, SPANS, 2, 2, 2 // S.itemsize, 2])


@gluon.constexpr_function
def state_layout(warps: int) -> gl.NVMMADistributedLayout:
    """[warp, token or channel, query]"""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def score(queries: gl.tensor, stage: gl.tensor, CACHE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    MMA: gl.constexpr = state_layout(S.warps)
    words = _read_words(stage, 0, CACHE, S).permute(0, 3, 6, 1, 4, 5, 2, 7, 8).reshape([S.warps, S.tokens, S.padded])
    words = gl.convert_layout(words, gl.DotOperandLayout(0, MMA, 4 // S.itemsize), assert_trivial=True)
    return mma_v2(open_pairs(words, queries.dtype), queries, gl.zeros([S.warps, S.tokens, S.columns], gl.float32, MMA))


@gluon.jit
def _as_operand(weights: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """An accumulator's 8x8 blocks lie across the lanes the other way round than the second operand's."""
    moved = gl.inline_asm_elementwise(
        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [weights], weights.dtype, False, 2
    )
    blocks = moved.reshape([S.warps, S.tokens // 8, 8, S.columns // 8, 8]).permute(0, 1, 4, 3, 2)
    B: gl.constexpr = gl.DotOperandLayout(1, weights.type.layout, 2)
    return gl.convert_layout(blocks.reshape(weights.shape), B, assert_trivial=True)


@gluon.jit
def weigh(weights: gl.tensor, sums: gl.tensor, stage: gl.tensor, CACHE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """The sums' channels are in the order of `value_channels`."""
    words = _read_words(stage, 1, CACHE, S).permute(0, 4, 6, 7, 1, 3, 5, 2, 8).reshape([S.warps, S.padded, S.tokens])
    words = gl.convert_layout(words, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)
    return mma_v2(open_pairs(words, weights.dtype), _as_operand(weights, S), sums)


@gluon.jit
def value_channels(index: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """ldmatrix transposes bytes in pairs, so of 16 one-byte channels the even ones come first."""
    return index // 16 * 16 + index % 8 * 2 + index // 8 % 2 if S.itemsize == 1 else index
