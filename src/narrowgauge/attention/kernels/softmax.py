"""One step of the online softmax.

A warp's state is a total as in `device.merge`: [warp, 1, query], [warp, 16, query] and [warp, channel, query].
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.merge import shift
from ...device.ptx import log2, reciprocal
from . import warp_products, warpgroup_products
from .arguments import Batch, Inputs
from .sight import Sight, hide
from .stages import read_scales


@gluon.constexpr_function
def layouts(warps: int, itemsize: int, wgmma: bool) -> tuple[Any, Any]:
    """Of the state and of the queries."""
    if wgmma:
        return warpgroup_products.state_layout(warps), warpgroup_products.state_layout(warps)
    return warp_products.state_layout(warps), gl.DotOperandLayout(1, warp_products.state_layout(warps), 4 // itemsize)


@gluon.jit
def empty_state(MMA: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    return (
        gl.full([S.warps, 1, S.columns], -float("inf"), gl.float32, MMA),
        gl.zeros([S.warps, 16, S.columns], gl.float32, MMA),
        gl.zeros([S.warps, S.padded, S.columns], gl.float32, MMA),
    )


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
    if len(inputs.cap):  # the hardware's tanh is too coarse for a cap of 50
        logits = inputs.cap[0] * (1 - 2 * reciprocal(gl.exp2(logits * 2.8853900817779268) + 1))
    logits = hide(logits, batch, sight, start, S)

    ranked = logits
    if S.token_scales[1]:  # the weights carry V's scales, and it is those products that must fit in fp16
        scales = read_scales(stage, 1, MMA, S)
        ranked += gl.minimum(gl.maximum(log2(gl.abs(scales)), -80.0), 120.0)
    new_top = gl.maximum(top, gl.max(ranked, 1)[:, None, :])
    weights, decay = gl.exp2(logits - shift(new_top)), gl.exp2(top - shift(new_top))
    added = gl.sum(weights.reshape([S.warps, S.tokens // 16, 16, S.columns]), 1)
    mass = mass * decay + gl.convert_layout(added, MMA, assert_trivial=True)
    if S.token_scales[1]:
        weights *= scales
    if S.wgmma:
        return new_top, mass, warpgroup_products.weigh(weights.to(DTYPE), sums * decay, stage, S)
    else:
        return new_top, mass, warp_products.weigh(weights.to(DTYPE), sums * decay, stage, CACHE, S)
