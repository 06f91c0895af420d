"""New tokens' heads: loading, rotating, quantising and storing them. Tensors are [1, row, channel]."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.ptx import unhoisted
from ...device.views import axis_beside, below, cell
from .arguments import Angles, Cache


@gluon.constexpr_function
def row_layout(rows: int, channels: int, warps: int) -> gl.BlockedLayout:
    """A warp takes whole rows, and up to four at once, because what belongs to a row repeats in all its lanes."""
    together = min(rows // warps, 4)
    vector = min(channels * together // 32, 4)
    return gl.BlockedLayout([1, 1, vector], [1, together, 32 // together], [1, warps, 1], [2, 1, 0])


@gluon.jit
def load_heads(starts: gl.tensor, live: gl.tensor, S: gl.constexpr) -> gl.tensor:
    channel = axis_beside(starts, 2, S.padded)
    return gl.load(starts + channel, live & (channel < S.dim), 0)


@gluon.jit
def fetch_rotation(
    starts: gl.tensor, live: gl.tensor, angles: Angles, tokens: gl.tensor, positions: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    """What `rotated` needs: at `positions`, unless the angles have their own. One outside the tables gives NaN."""
    fetched: gl.tuple = (load_heads(starts, live, S),)
    if len(angles):
        if len(angles.positions):
            positions = gl.load(cell(angles.positions, (tokens,)), live, 0)
        channel = axis_beside(starts, 2, S.padded) + unhoisted(0)
        if S.style == "gptj":
            second, pair, partner = channel % 2 == 1, channel // 2, channel ^ 1
        else:
            second = channel >= angles.pairs
            pair = gl.where(second, channel - angles.pairs, channel)
            partner = gl.where(second, pair, channel + angles.pairs)
        turning = live & (channel < 2 * angles.pairs)
        others = gl.load(starts + partner, turning, 0)
        known = turning & below(positions, angles.known)
        cos = gl.load(cell(angles.cos, (positions, pair)), known, float("nan"))
        sin = gl.load(cell(angles.sin, (positions, pair)), known, 0)
        fetched += (others, cos, sin, second, turning)
    return fetched


@gluon.jit
def rotated(fetched: gl.tuple) -> gl.tensor:
    if len(fetched) == 1:
        return fetched[0]
    else:
        values, others, cos, sin, second, turning = fetched
        across = others.to(gl.float32) * sin.to(gl.float32)
        turned = gl.fma(values.to(gl.float32), cos.to(gl.float32), gl.where(second, across, -across))
        return gl.where(turning, turned.to(values.dtype), values)


@gluon.jit
def largest_bits(values: gl.tensor) -> gl.tensor:
    """Each row's largest magnitude in fp32, as an integer, because that keeps a NaN."""
    return gl.max(values.to(gl.float32).to(gl.int32, bitcast=True) & 0x7FFFFFFF, 2)[:, :, None]


@gluon.jit
def narrow(values: gl.tensor, scale: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """values / scale. Eight bits saturate, but FP8 keeps what was not finite as NaN."""
    scaled = gl.div_rn(values.to(gl.float32), scale)
    if DTYPE == gl.int8:
        return gl.inline_asm_elementwise("cvt.rni.sat.s8.f32 $0, $1;", "=r,f", [scaled], gl.int32, True, 1).to(DTYPE)
    elif DTYPE == gl.float8e4nv:
        return gl.where(gl.abs(values.to(gl.float32)) < float("inf"), scaled, float("nan")).to(DTYPE)
    else:
        return scaled.to(DTYPE)


@gluon.jit
def _store(
    pool: View, scales: View, place: gl.tuple, values: gl.tensor, largest: gl.tensor, live: gl.tensor, S: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = pool.start.dtype.element_ty
    if not len(scales):
        codes = values if values.dtype == DTYPE else narrow(values, 1.0, DTYPE)
    elif len(scales.strides) == 1:
        codes = narrow(values, gl.load(cell(scales, (place[2],))), DTYPE)
    else:
        scale = gl.div_rn(largest.to(gl.float32, bitcast=True), 127.0 if DTYPE == gl.int8 else 448.0)
        scale = gl.where(largest < 0x7F800000, gl.maximum(scale, 2.0**-126), float("nan"))
        gl.store(cell(scales, place), scale, live)
        codes = narrow(values, scale, DTYPE)
    channel = axis_beside(values, 2, S.padded)
    offsets = channel if S.aligned else channel.to(gl.int64) * pool.strides[3]
    gl.store(cell(pool, place) + offsets, codes, live & (channel < S.dim))


@gluon.jit
def store_tokens(
    cache: Cache, places: gl.tuple, keys: gl.tensor, values: gl.tensor, live: gl.tensor, S: gl.constexpr
) -> None:
    """`places` are K's and V's (page, token, head)."""
    k_largest, v_largest = largest_bits(keys), largest_bits(values)
    if S.tail:  # one vector, under one scale
        k_largest = gl.maximum(k_largest, v_largest)
        v_largest = k_largest
    _store(cache.k, cache.k_scale, places[0], keys, k_largest, live, S.keys)
    v_scale = cache.k_scale if S.tail and not S.token_scales[1] else cache.v_scale
    _store(cache.v, v_scale, places[1], values, v_largest, live, S)
