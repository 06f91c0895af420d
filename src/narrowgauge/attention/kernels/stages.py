"""Cached tokens on their way into shared memory.

A *team* of warps shares a ring of stages, and each of its warps has other queries. A stage holds K, V and their scales,
at the offsets that `settings.Attend` gives. Tokens that are not held arrive as zeros.

Tensors are [warp, register, lane]. Each lane finds one token, and then neighbouring lanes copy it together.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.arguments import View
from ...device.ptx import pinned, shared_base
from ...device.views import axis, axis_beside, moved, prefetch_bytes
from ...runtime.compat import barrier
from .addressing import is_held, within_page
from .arguments import Cache
from .halves import widen


@gluon.jit
def threads(S: gl.constexpr) -> gl.tuple:
    """Each one's warp and lane."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 1, 32], [S.warps, 1, 1], [2, 1, 0])
    return axis(0, S.warps, LAYOUT), axis(2, 32, LAYOUT)


@gluon.jit
def step_tokens(S: gl.constexpr) -> gl.tensor:
    """The one of a step's tokens that each thread finds."""
    warp, lane = threads(S)
    return warp * S.warp_tokens + lane % S.warp_tokens


@gluon.jit
def stage_start(stage: gl.tensor, team: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.ring_offset + team * (S.stages * S.stage_bytes) + stage * S.stage_bytes


@gluon.jit
def _scales_start(stage: gl.tensor, team: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + team * (S.stages * S.scales_stride) + stage * S.scales_stride + S.scales_offset


@gluon.jit
def swizzled(start: gl.tensor, token: gl.tensor, vector: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """So that the same vector of eight tokens lies in all banks. As wgmma wants, each line of a head has a panel."""
    twist = token % 8 if S.line_bytes == 128 else token // 2 % 4
    # Ending in a sum would let ptxas take `start` as a uniform offset, which it misencodes in a streaming copy.
    return pinned(start + token * S.line_bytes + vector * 16) ^ twist * 16


@gluon.jit
def _token_start(view: View, page: gl.tensor, within: gl.tensor, head: gl.tensor, S: gl.constexpr) -> gl.tensor:
    start = moved(moved(view.start, head, view.strides[2]), page, view.strides[0])
    return start if S.page_size == 1 else moved(start, within, view.strides[1])


@gluon.jit
def _spread(starts: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """From the lane that found each token to those that copy it."""
    TOGETHER: gl.constexpr = 32 // S.token_lanes
    finder = axis_beside(starts, 1, S.warp_tokens // TOGETHER) * TOGETHER + threads(S)[1] // S.token_lanes
    return gl.inline_asm_elementwise(
        "{ .reg .b32 a, b; mov.b64 {a, b}, $1;"
        "shfl.sync.idx.b32 a, a, $2, 31, -1; shfl.sync.idx.b32 b, b, $2, 31, -1; mov.b64 $0, {a, b}; }",
        "=l,l,r", [starts.to(gl.int64), finder], gl.int64, False, 1,
    )  # fmt: skip


@gluon.jit
def _spread_held(starts: gl.tensor, held: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """The same, and whether each is held, which travels as the address's sign."""
    spread = _spread(gl.where(held, starts.to(gl.int64), -1), S)
    return spread, (spread >> 32).to(gl.int32) >= 0


@gluon.jit
def _targets(stage: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Of a lane's first vector of K, for each token that it helps to copy. Bytes that will widen leave room for it."""
    TOGETHER: gl.constexpr = 32 // S.token_lanes
    warp, lane = threads(S)
    start, own = stage_start(stage, warp // S.team_warps, S), warp % S.team_warps * S.warp_tokens
    later = axis_beside(lane, 1, S.warp_tokens // TOGETHER) * TOGETHER  # the swizzle repeats after eight tokens
    near = pinned(swizzled(start, own + later % 8 + lane // S.token_lanes, lane % S.token_lanes * (1 + S.widens), S))
    return near + (later & -8) * S.line_bytes


@gluon.jit
def _copy_heads(pool: View, starts: gl.tensor, held: gl.tensor, targets: gl.tensor, S: gl.constexpr) -> None:
    WIDTH: gl.constexpr = 16 // S.itemsize
    BITS: gl.constexpr = gl.int8 if S.itemsize == 1 else gl.int16
    starts, channel = starts.to(pool.start.dtype), threads(S)[1] % S.token_lanes * WIDTH
    for first in gl.static_range(0, S.vectors, S.token_lanes):
        real = held if (first + S.token_lanes) * WIDTH <= S.dim else held & (first * WIDTH + channel < S.dim)
        panel = targets + first // S.token_lanes * S.line_bytes * S.tokens
        if S.aligned:
            warp_memory.copy(panel, starts + channel + first * WIDTH, real, True, 16, True)
        else:
            for element in range(WIDTH):
                sources = starts + (channel + first * WIDTH + element).to(gl.int64) * pool.strides[3]
                values = gl.load(sources.to(gl.pointer_type(BITS)), real, 0)
                warp_memory.store(panel + element * S.itemsize, values, True, 1)


@gluon.jit
def copy_side(
    cache: Cache, pages: gl.tuple, positions: gl.tensor, head: gl.tensor, stage: gl.tensor, SIDE: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """K or V alone, without scales."""
    starts = _token_start(cache[SIDE], pages[SIDE], within_page(positions, S), head, S)
    starts, held = _spread_held(starts, is_held(cache, pages), S)
    _copy_heads(cache[SIDE], starts, held, _targets(stage, S) + SIDE * S.values_offset, S)


@gluon.jit
def copy_step(
    cache: Cache, pages: gl.tuple, positions: gl.tensor, head: gl.tensor, stage: gl.tensor, S: gl.constexpr
) -> None:
    within = within_page(positions, S)
    if S.tail:
        starts = _token_start(cache.v, pages[1], within, head, S)
        values, held = _spread_held(starts, is_held(cache, pages), S)
        _copy_heads(cache.v, values, held, _targets(stage, S), S)
        if S.keys.token_lanes != S.token_lanes:
            values, held = _spread_held(starts, is_held(cache, pages), S.keys)
        tails = values + S.dim * S.itemsize * (1 if S.aligned else cache.v.strides[3].to(gl.int64))
        _copy_heads(cache.v, tails, held, _targets(stage, S.keys), S.keys)
    else:
        keys, held = _spread_held(_token_start(cache.k, pages[0], within, head, S), is_held(cache, pages), S)
        values, targets = _spread(_token_start(cache.v, pages[1], within, head, S), S), _targets(stage, S)
        _copy_heads(cache.k, keys, held, targets, S)
        _copy_heads(cache.v, values, held, targets + S.values_offset, S)
    warp, lane = threads(S)
    start, own = _scales_start(stage, warp // S.team_warps, S), warp % S.team_warps * S.warp_tokens
    for side in gl.static_range(2):
        if S.token_scales[side]:
            source = _token_start(cache.v_scale if side else cache.k_scale, pages[side], within, head, S)
            target = start + 4 * (side * S.tokens + own + lane)
            warp_memory.copy(target, source, is_held(cache, pages), lane < S.warp_tokens, 4)


@gluon.jit
def widen_side(stage: gl.tensor, CACHE: gl.constexpr, S: gl.constexpr) -> None:
    """In place. A thread takes the vectors that `copy_step` gives it, so it need not wait for another's."""
    targets = _targets(stage, S)
    beside = pinned(targets ^ 16)
    for panel in gl.static_range(0, S.side_bytes, S.line_bytes * S.tokens):
        words = warp_memory.load_words(targets + panel)
        for half in gl.static_range(2):
            pairs = widen(words[2 * half], CACHE, 0x3210) + widen(words[2 * half + 1], CACHE, 0x3210)
            warp_memory.store_words((beside if half else targets) + panel, pairs)


@gluon.jit
def prefetch_step(cache: Cache, pages: gl.tuple, positions: gl.tensor, head: gl.tensor, S: gl.constexpr) -> None:
    held, within = is_held(cache, pages) & (threads(S)[1] < S.warp_tokens), within_page(positions, S)
    if not S.tail:
        prefetch_bytes(_token_start(cache.k, pages[0], within, head, S), S.dim * S.itemsize, held)
    prefetch_bytes(_token_start(cache.v, pages[1], within, head, S), (S.dim + S.tail) * S.itemsize, held)


@gluon.constexpr_function
def _meet_text(warps: int) -> str:
    return f"bar.sync $1, {32 * warps};"


@gluon.jit
def await_stage(depth: gl.tensor, S: gl.constexpr) -> None:
    """The oldest of `depth` in flight: all stages, or all but one."""
    warp_memory.wait(S.stages - 1)
    if depth < S.stages:
        warp_memory.wait(S.stages - 2)
    meet_team(S)


@gluon.jit
def meet_team(S: gl.constexpr) -> None:
    if S.team_warps == 1:
        warp_memory.converge()
    elif S.teams == 1:
        barrier()
    else:
        team = threads(S)[0] // S.team_warps
        gl.inline_asm_elementwise(_meet_text(S.team_warps), "=r,r", [1 + team], gl.int32, False, 1)


@gluon.jit
def token_offsets(
    start: gl.tensor, FIRST: gl.constexpr, STRIDE: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """start + STRIDE * (FIRST + token), for a team's tokens."""
    token = axis(1, S.tokens, MMA)
    if S.tail:  # whose loops have no registers for an offset of each token, so all but the lane's part stay constants
        LANES: gl.constexpr = 6 if S.wgmma else 7
        return pinned(start + STRIDE * (token & LANES)) + STRIDE * (FIRST + (token & ~LANES))
    else:
        return start + STRIDE * (FIRST + token)


@gluon.jit
def read_scales(stage: gl.tensor, SIDE: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """[warp, token, 1]"""
    starts = _scales_start(stage, axis(0, S.warps, MMA) // S.team_warps, S)
    return warp_memory.load(token_offsets(starts, SIDE * S.tokens, 4, MMA, S), gl.float32, 1)
