"""One step of the online softmax. Tokens lie along the MMA's M and queries along its N, which is as short as 8.

A warp's state is a total as in `device.merge`: [warp, 1, query], [warp, 16, query] and [warp, channel, query].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...device.merge import shift
from ...device.ptx import log2, reciprocal
from .arguments import Batch, Inputs
from .fragments import read_keys, read_scales, read_values
from .queries import hide


@gluon.jit
def empty_state(MMA: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    return (
        gl.full([S.warps, 1, S.columns], -float("inf"), gl.float32, MMA),
        gl.zeros([S.warps, 16, S.columns], gl.float32, MMA),
        gl.zeros([S.warps, S.padded, S.columns], gl.float32, MMA),
    )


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
def attend_step(
    state: gl.tuple, queries: gl.tuple, inputs: Inputs, batch: Batch, sight: gl.tuple, start: gl.tensor,
    stage: gl.tensor, CACHE: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    top, mass, sums = state
    MMA: gl.constexpr = sums.type.layout
    DTYPE: gl.constexpr = queries[0].dtype
    keys = read_keys(stage, CACHE, DTYPE, gl.DotOperandLayout(0, MMA, 4 // S.itemsize), S)
    logits = mma_v2(keys, queries[0], gl.zeros([S.warps, S.tokens, S.columns], gl.float32, MMA)) * queries[1]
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
    values = read_values(stage, CACHE, DTYPE, gl.DotOperandLayout(0, MMA, 2), S)
    return new_top, mass, mma_v2(values, _as_operand(weights.to(DTYPE), S), sums * decay)
