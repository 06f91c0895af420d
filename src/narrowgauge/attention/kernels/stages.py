"""Cached tokens on their way through shared memory, from the cache to MMA operands.

A *team* of warps shares a ring of stages, and each of its warps has other queries. A stage holds K, V and their scales,
at the offsets that `settings.Attend` gives. Tokens that are not held arrive as zeros.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.arguments import View
from ...device.ptx import pinned, shared_base
from ...device.registers import open_pairs, stack
from ...device.views import axis, axis_beside, moved, prefetch
from ...runtime.compat import barrier
from .addressing import is_held, within_page
from .arguments import Cache


@gluon.constexpr_function
def _copy_layout(vectors: int, teams: int, team_warps: int) -> gl.BlockedLayout:
    """[team, token, 16 bytes]. Neighbouring lanes cover a line."""
    lanes = min(vectors, 8)
    return gl.BlockedLayout([1, 1, 1], [1, 32 // lanes, lanes], [teams, team_warps, 1], [2, 1, 0])


@gluon.jit
def step_tokens(S: gl.constexpr) -> gl.tensor:
    """Those of a step that each thread copies."""
    LAYOUT: gl.constexpr = _copy_layout(S.vectors, S.teams, S.team_warps)
    return axis(0, S.teams, LAYOUT) * S.tokens + axis(1, S.tokens, LAYOUT)


@gluon.jit
def _stage_start(stage: gl.tensor, team: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.ring_offset + team * (S.stages * S.stage_bytes) + stage * S.stage_bytes


@gluon.jit
def _swizzled(token: gl.tensor, vector: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """So that the same vector of eight tokens lies in all banks."""
    twist = token % 8 if S.vectors >= 8 else token // 2 % 4
    return token * (16 * S.vectors) + (vector ^ twist) * 16


@gluon.jit
def _token_start(view: View, place: gl.tuple, offset: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """What does not change from step to step comes first."""
    page, within, head = place
    start = moved(moved(view.start + offset, head, view.strides[2]), page, view.strides[0])
    return start if S.page_size == 1 else moved(start, within, view.strides[1])


@gluon.jit
def _copy_rows(pool: View, place: gl.tuple, held: gl.tensor, starts: gl.tensor, S: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = held.type.layout
    WIDTH: gl.constexpr = 16 // S.itemsize
    LANES: gl.constexpr = min(S.vectors, 8)
    BITS: gl.constexpr = gl.int8 if S.itemsize == 1 else gl.int16
    channel = axis(2, LANES, LAYOUT) * WIDTH
    rows = _token_start(pool, place, channel if S.aligned else channel.to(gl.int64) * pool.strides[3], S)
    token = axis(1, S.tokens, LAYOUT)
    REPEAT: gl.constexpr = max(32 // LANES * S.team_warps, 8)  # a thread's tokens this far apart have the same swizzle
    targets = pinned(starts + _swizzled(token % REPEAT, axis(2, LANES, LAYOUT), S)) + (token & -REPEAT) * 16 * S.vectors
    for first in gl.static_range(0, S.vectors, LANES):
        real = held if (first + LANES) * WIDTH <= S.dim else held & (first * WIDTH + channel < S.dim)
        if S.aligned:
            warp_memory.copy(targets + 16 * first, rows + first * WIDTH, real, True, 16, S.policy)
        else:
            for element in range(WIDTH):
                sources = rows + (first * WIDTH + element).to(gl.int64) * pool.strides[3]
                values = gl.load(sources.to(gl.pointer_type(BITS)), real, 0)
                warp_memory.store(targets + 16 * first + element * S.itemsize, values, True, 1)


@gluon.jit
def _copy_side(
    pool: View, scales: View, place: gl.tuple, held: gl.tensor, stage: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = held.type.layout
    starts = _stage_start(stage, axis(0, S.teams, LAYOUT), S)
    _copy_rows(pool, place, held, starts + SIDE * S.side_bytes, S)
    if S.token_scales[SIDE]:
        targets = starts + 2 * S.side_bytes + 4 * (SIDE * S.tokens + axis(1, S.tokens, LAYOUT))
        warp_memory.copy(targets, _token_start(scales, place, 0, S), held, axis(2, min(S.vectors, 8), LAYOUT) == 0, 4)


@gluon.jit
def copy_step(
    cache: Cache, pages: gl.tuple, positions: gl.tensor, head: gl.tensor, stage: gl.tensor, S: gl.constexpr
) -> None:
    held, within = is_held(cache, pages), within_page(positions, S)
    _copy_side(cache.k, cache.k_scale, (pages[0], within, head), held, stage, 0, S)
    _copy_side(cache.v, cache.v_scale, (pages[1], within, head), held, stage, 1, S)


@gluon.jit
def prefetch_step(cache: Cache, pages: gl.tuple, positions: gl.tensor, head: gl.tensor, S: gl.constexpr) -> None:
    channel = axis_beside(positions, 2, min(S.vectors, 8)) * (max(S.vectors, 8) * 2 // S.itemsize)
    real, within = is_held(cache, pages) & (channel < S.dim), within_page(positions, S)
    prefetch(_token_start(cache.k, (pages[0], within, head), channel, S), real)
    prefetch(_token_start(cache.v, (pages[1], within, head), channel, S), real)


@gluon.constexpr_function
def _lanes_layout(warps: int) -> gl.BlockedLayout:
    """[warp, lane, register]"""
    return gl.BlockedLayout([1, 1, 1], [1, 32, 1], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def _meet_text(warps: int) -> str:
    return f"bar.sync $1, {32 * warps};"


@gluon.jit
def meet_team(S: gl.constexpr) -> None:
    if S.team_warps == 1:
        warp_memory.converge()
    elif S.teams == 1:
        barrier()
    else:
        team = axis(0, S.warps, _lanes_layout(S.warps)) // S.team_warps
        gl.inline_asm_elementwise(_meet_text(S.team_warps), "=r,r", [1 + team], gl.int32, False, 1)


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
    LAYOUT: gl.constexpr = _lanes_layout(S.warps)
    TILES: gl.constexpr = S.tokens // 16
    SPANS: gl.constexpr = S.vectors // 2
    lane, index = axis(1, 32, LAYOUT), axis(2, TILES * SPANS, LAYOUT)
    upper_tokens, upper_bytes = (lane // 16, lane // 8 % 2) if SIDE else (lane // 8 % 2, lane // 16)
    starts = _stage_start(stage, axis(0, S.warps, LAYOUT) // S.team_warps, S) + SIDE * S.side_bytes
    # Only the first four spans meet the swizzle; the rest of an address is a constant.
    near = _swizzled(upper_tokens * 8 + lane % 8, index % min(SPANS, 4) * 2 + upper_bytes, S)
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
    starts = _stage_start(stage, axis(0, S.warps, MMA) // S.team_warps, S) + 2 * S.side_bytes
    return warp_memory.load(starts + 4 * (SIDE * S.tokens + axis(1, S.tokens, MMA)), gl.float32, 1)
