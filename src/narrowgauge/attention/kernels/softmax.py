"""One step of the online softmax.

A warp's state is a total as in `device.merge`: [warp, 1, query], [warp, 16, query] and [warp, channel, query].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.merge import shift
from ...device.ptx import execute, log2, reciprocal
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


@gluon.constexpr_function
def _rare_products_text(count: int) -> str:
    """A thread has one factor for all its values, which is nearly always 1."""
    copies = "".join(f"mov.f32 ${i}, ${count + i};" for i in range(count))
    products = "".join(f"mul.rn.f32 ${i}, ${i}, ${2 * count};" for i in range(count))
    return (
        f"{{ .reg .pred p; {copies} setp.neu.f32 p, ${2 * count}, 1.0;"
        f"vote.sync.any.pred p, p, -1; @!p bra.uni done; {products} done: }}"
    )


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=&f"] * count + ["f"] * 2 * count)


@gluon.jit
def _fused_exponents(logits: gl.tensor, gain: gl.tensor, top: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """logits * gain - top, in one instruction each.

    A large top is too far from the exact product that it was rounded from. Then the products are rounded as well.
    """
    COUNT: gl.constexpr = S.tokens * S.columns // 32
    TEXT: gl.constexpr = _rare_products_text(COUNT)
    pairs = gl.abs(top).reshape([S.warps, 2, 8])  # each in one thread
    largest = gl.broadcast(gl.max(pairs, 1)[:, None, :], pairs)[0].reshape(top.shape)
    large = gl.convert_layout(largest, top.type.layout, assert_trivial=True) > 256
    operands = [logits, gl.where(large, gain, 1.0)]
    logits = gl.inline_asm_elementwise(TEXT, _constraints(COUNT), operands, gl.float32, True, COUNT)
    return gl.fma(logits, gl.where(large, 1.0, gain), -top)


@gluon.jit
def _by_sixteens(values: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Reducing this along its second axis makes several short chains of instructions, and not one long one."""
    return values.reshape([S.warps, S.tokens // 16, 16, S.columns])


@gluon.jit
def softmax_step(
    top: gl.tensor, mass: gl.tensor, logits: gl.tensor, gain: gl.tensor, inputs: Inputs, batch: Batch, sight: Sight,
    start: gl.tensor, stage: gl.tensor, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """For the step from `start`: the new top and mass, the weights of V's codes, and the factor for the old sums.

    The logits are still to be multiplied by `gain`, which the loops that are short of time leave for the exponent.
    """
    MMA: gl.constexpr = logits.type.layout
    DEFERS: gl.constexpr = S.wgmma and not S.widens and not len(inputs.cap)
    if DEFERS:
        if not gain > 2.0**-126:
            execute("")  # keeps this a branch
            logits, gain = logits * gain, gl.to_tensor(1.0)
    else:
        logits *= gain
    if S.token_scales[0]:
        logits *= read_scales(stage, 0, MMA, S)
    if len(inputs.cap):
        logits = inputs.cap[0] * _tanh(logits)
    logits = hide(logits, batch, sight, start, S)

    ranked = logits
    if S.token_scales[1]:  # the weights carry V's scales, and it is those products that must fit in fp16
        scales = read_scales(stage, 1, MMA, S)
        ranked += gl.minimum(gl.maximum(log2(gl.abs(scales)), -80.0), 120.0)
    if S.wgmma:
        ranked = gl.convert_layout(gl.max(_by_sixteens(ranked, S), 1), MMA, assert_trivial=True)
    highest = gl.max(ranked, 1)[:, None, :]
    new_top = gl.maximum(top, highest * gain if DEFERS else highest)
    exponents = _fused_exponents(logits, gain, shift(new_top), S) if DEFERS else logits - shift(new_top)
    decay, weights = gl.exp2(top - shift(new_top)), gl.exp2(exponents)
    added = gl.sum(_by_sixteens(weights, S), 1)
    mass = mass * decay + gl.convert_layout(added, mass.type.layout, assert_trivial=True)
    return new_top, mass, weights * scales if S.token_scales[1] else weights, decay
