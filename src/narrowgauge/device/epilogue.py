"""From fp32 sums to the stored result: channel scales, bias, activation, gate, residual.

Sums come as a [tokens, features] tensor for each half of the weight, or as one alone. Operands are fetched in a step of
their own, so that a kernel can hide their latency.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .activations import activate
from .arguments import Target


@dataclass(frozen=True)
class Finish:
    channel_scales: bool
    bias: str | None  # "vector" or "matrix"
    activation: str | None
    gated: bool
    combine: str | None  # None without a residual
    post: str | None
    halves: int = 2


@gluon.jit
def target_of_expert(target: Target, expert: gl.tensor, FINISH: gl.constexpr) -> Target:
    """Each has channel scales for whole strips."""
    if FINISH.channel_scales:
        scales = target.channel_scales + expert.to(gl.int64) * (16 * gl.cdiv(target.height, 16))
        return Target(*target[:6], scales, *target[7:])
    else:
        return target


@gluon.jit
def _columns(
    target: Target, corner: gl.tuple, HALF: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    features = gl.multiple_of(corner[2], 8) + gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))
    columns = HALF * target.half + features
    return columns, (columns < (target.height if HALF else target.half)) & (features // 8 >= corner[3] // 8)


@gluon.jit
def _cells(target: Target, corner: gl.tuple, HALF: gl.constexpr, SHAPE: gl.constexpr, IO: gl.constexpr) -> gl.tuple:
    rows = corner[0] + gl.arange(0, SHAPE[0], gl.SliceLayout(1, IO))[:, None]
    columns, real = _columns(target, corner, HALF, SHAPE[1], IO)
    return rows.to(gl.int64), columns[None, :], (rows < corner[1]) & real[None, :]


@gluon.jit
def _fetch_half(
    target: Target, corner: gl.tuple, HALF: gl.constexpr, SHAPE: gl.constexpr, MATH: gl.constexpr, IO: gl.constexpr,
    FINISH: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    columns, real = _columns(target, corner, HALF, SHAPE[1], MATH)
    rows, io_columns, mask = _cells(target, corner, HALF, SHAPE, IO)
    scale: gl.tuple = ()
    bias: gl.tuple = ()
    residual: gl.tuple = ()
    if FINISH.channel_scales:
        scale = (gl.load(target.channel_scales + (columns - HALF * target.half) * 2 + HALF, real),)
    if FINISH.bias == "vector":
        bias = (gl.load(target.bias + columns, real),)
    if FINISH.bias == "matrix":
        bias = (gl.load(target.bias + rows * target.bias_stride + io_columns, mask),)
    if FINISH.combine is not None and not (HALF and FINISH.gated):
        residual = (gl.load(target.residual + rows * target.residual_stride + io_columns, mask),)
    return scale, bias, residual


@gluon.jit
def fetch_operands(
    target: Target, corner: gl.tuple, SHAPE: gl.constexpr, MATH: gl.constexpr, IO: gl.constexpr, FINISH: gl.constexpr
) -> gl.tuple:
    """Sums will be in the layout MATH, and IO suits global memory.

    `corner` is the first token, the end of the tokens, the first feature, and the first feature to store.
    """
    operands: gl.tuple = ()
    for half in gl.static_range(FINISH.halves):
        operands += (_fetch_half(target, corner, half, SHAPE, MATH, IO, FINISH),)
    return operands


@gluon.jit
def _beside(operand: gl.tensor, sums: gl.tensor) -> gl.tensor:
    if len(operand.shape) == 1:
        return operand.to(gl.float32)[None, :]
    else:
        return gl.convert_layout(operand, sums.type.layout).to(gl.float32)


@gluon.jit
def _affine(sums: gl.tensor, operands: gl.tuple) -> gl.tensor:
    if len(operands[0]):
        sums *= _beside(operands[0][0], sums)
    if len(operands[1]):
        sums += _beside(operands[1][0], sums)
    return sums


@gluon.jit
def result(sums: gl.tuple, operands: gl.tuple, target: Target, HALF: gl.constexpr, FINISH: gl.constexpr) -> gl.tensor:
    """In the output's dtype. A gate leaves only a first half."""
    values = activate(_affine(sums[HALF], operands[HALF]), FINISH.activation)
    if FINISH.gated:
        values *= _affine(sums[1], operands[1])
    if FINISH.combine == "add":
        values += _beside(operands[HALF][2][0], values)
    if FINISH.combine == "mul":
        values *= _beside(operands[HALF][2][0], values)
    return activate(values, FINISH.post).to(target.out.dtype.element_ty)


@gluon.jit
def store(values: gl.tensor, target: Target, corner: gl.tuple, HALF: gl.constexpr) -> None:
    IO: gl.constexpr = values.type.layout
    rows, columns, mask = _cells(target, corner, HALF, values.shape, IO)
    gl.store(target.out + rows * target.out_stride + columns, values, mask)


@gluon.jit
def finish(
    sums: gl.tuple, operands: gl.tuple, target: Target, corner: gl.tuple, IO: gl.constexpr, FINISH: gl.constexpr
) -> None:
    for half in gl.static_range(1 if FINISH.gated else FINISH.halves):
        store(gl.convert_layout(result(sums, operands, target, half, FINISH), IO), target, corner, half)


@gluon.jit
def split_halves(sums: gl.tensor, MATH: gl.constexpr) -> gl.tuple:
    """[rows of strips, tokens] to the two halves."""
    STRIPS: gl.constexpr = sums.shape[0] // 16
    TOKENS: gl.constexpr = sums.shape[1]
    first, second = gl.split(sums.reshape([STRIPS, 2, 8, TOKENS]).permute(3, 0, 2, 1).reshape([TOKENS, STRIPS * 8, 2]))
    return gl.convert_layout(first, MATH, assert_trivial=True), gl.convert_layout(second, MATH, assert_trivial=True)
