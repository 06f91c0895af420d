"""RMSNorm folded into the few-rows kernel: x meets the norm's gains in the ring, and the sums meet 1 / rms at the end.

Only bf16 has the range for x times the gains. `norm` is the gains and eps. The gains are read early, with the weight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device import warp_memory
from ..device.views import axis


@gluon.constexpr_function
def _by_lane(warps: int) -> gl.BlockedLayout:
    """[warp, token, column]"""
    return gl.BlockedLayout([1, 1, 4], [1, 1, 32], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def no_squares(S: gl.constexpr) -> gl.tensor:
    return _lane_sums(gl.zeros([S.warps, S.tokens, S.run], gl.float32, _by_lane(S.warps)))


@gluon.jit
def _lane_sums(squares: gl.tensor) -> gl.tensor:
    return gl.sum(squares.reshape([squares.shape[0], squares.shape[1], 32, 4]), 3)


@gluon.jit
def copy_gains(
    norm: gl.tuple, width: gl.tensor, step: gl.tensor, start: gl.tensor, threads: gl.tuple, S: gl.constexpr
) -> None:
    warp, lane = threads
    column = (step * S.warps + warp) * S.run + 8 * lane
    warp_memory.copy(start + S.gains_offset + 16 * lane, norm[0] + column, column < width, lane < 16)


@gluon.jit
def apply_gains(
    squares: gl.tensor, stage: gl.tensor, ADDRESS: gl.constexpr, TWIST: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Multiply a stage's x in place, and add to each lane's sums of its squares. TWIST is a row's swizzle."""
    LAYOUT: gl.constexpr = _by_lane(S.warps)
    start, token, byte = (
        ADDRESS(stage, axis(0, S.warps, LAYOUT), S),
        axis(1, S.tokens, LAYOUT),
        2 * axis(2, S.run, LAYOUT),
    )
    places = start + S.x_offset + token * (2 * S.run) + (byte ^ TWIST(token))
    x, gains = warp_memory.load(places, gl.bfloat16, 4), warp_memory.load(start + S.gains_offset + byte, gl.bfloat16, 4)
    warp_memory.store(places, x * gains, True, 4)
    warp_memory.converge()
    wide = x.to(gl.float32)
    return squares + _lane_sums(wide * wide)


@gluon.jit
def share_squares(squares: gl.tensor, S: gl.constexpr) -> gl.shared_memory_descriptor:
    """[warp, token], with the tokens repeated up to an MMA's 8."""
    sums = gl.sum(squares, 2).reshape([S.warps, 1, S.tokens])
    sums = sums.broadcast_to([S.warps, 8 // S.tokens, S.tokens]).reshape([S.warps, 8])
    return gl.allocate_shared_memory(gl.float32, sums.shape, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), sums)


@gluon.jit
def inverse_rms(
    shared: gl.shared_memory_descriptor, norm: gl.tuple, width: gl.tensor, TOTALS: gl.constexpr, OUT: gl.constexpr
) -> gl.tensor:
    """[token, 1]"""
    sums = gl.sum(shared.load(gl.SliceLayout(2, gl.SliceLayout(3, TOTALS))), 0)
    return gl.convert_layout(gl.rsqrt(sums / width + norm[1]), gl.SliceLayout(1, OUT), assert_trivial=True)[:, None]
