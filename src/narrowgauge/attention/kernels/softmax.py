"""One step of the online softmax.

A warp's state is a total as in `device.merge`: [warp, 1, query], [warp, 16, query] and [warp, channel, query].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.merge import shift
from ...device.ptx import log2, reciprocal
from ...device.registers import cut
from . import warp_products, warpgroup_products
from .arguments import Batch, Inputs
from .sight import Sight, hide
from .stages import read_scales


@gluon.jit
def empty_state(MMA: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    return (
        gl.full([S.warps, 1, S.columns], -float("inf"), gl.float32, MMA),
        gl.zeros([S.warps, 16, S.columns], gl.float32, MMA),
        gl.zeros([S.warps, S.padded, S.columns], gl.float32, MMA),
    )


@gluon.jit
def _tanh(x: gl.tensor) -> gl.tensor:
    """To a few parts in a million at any size. The hardware's is too coarse for a cap of 50."""
    series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
    return gl.where(gl.abs(x) < 0.125, series, 1 - 2 * reciprocal(gl.exp2(x * 2.8853900817779268) + 1))


@gluon.jit
def _exponentiate(logits: gl.tensor, top: gl.tensor, mass: gl.tensor) -> gl.tuple:
    """The weights, and the mass with them."""
    weights = gl.exp2(logits - shift(top))
    added = gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 16, 16, weights.shape[2]]), 1)
    return weights, mass + gl.convert_layout(added, mass.type.layout, assert_trivial=True)


@gluon.jit
def absorb_step(
    state: gl.tuple, logits: gl.tensor, inputs: Inputs, batch: Batch, sight: Sight, start: gl.tensor, stage: gl.tensor,
    CACHE: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    top, mass, sums = state
    MMA: gl.constexpr = sums.type.layout
    DTYPE: gl.constexpr = gl.float16 if S.itemsize == 1 else CACHE
    if S.token_scales[0]:
        logits *= read_scales(stage, 0, MMA, S)
    if len(inputs.cap):
        logits = inputs.cap[0] * _tanh(logits)
    logits = hide(logits, batch, sight, start, S)

    ranked = logits
    if S.token_scales[1]:  # the weights carry V's scales, and it is those products that must fit in fp16
        scales = read_scales(stage, 1, MMA, S)
        ranked += gl.minimum(gl.maximum(log2(gl.abs(scales)), -80.0), 120.0)
    new_top = gl.maximum(top, gl.max(ranked, 1)[:, None, :])
    decay = gl.exp2(top - shift(new_top))
    if S.wgmma:
        mass, started, slices = mass * decay, warpgroup_products.start_sums(sums * decay, S), cut(logits, 2, 1)
        for index in gl.static_range(2):  # the first half is weighed while the second is exponentiated
            weights, mass = _exponentiate(gl.convert_layout(slices[index], MMA, assert_trivial=True), new_top, mass)
            started = warpgroup_products.weigh(weights.to(DTYPE), started, stage, index, S)
        return new_top, mass, warpgroup_products.await_product(started, S)
    else:
        weights, mass = _exponentiate(logits, new_top, mass * decay)
        if S.token_scales[1]:
            weights *= scales
        return new_top, mass, warp_products.weigh(weights.to(DTYPE), sums * decay, stage, CACHE, S)
