"""Merging partial attention: across warps, blocks, launches and ranks alike.

A *part* is normalised values [part, row, channel] and their base-2 log-sum-exp [part, row, 1], which is -inf if it is
empty. A *total* is (largest log, sum of weights, weighted sum), each with one part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .ptx import log2, reciprocal


@gluon.jit
def empty_total(ROWS: gl.constexpr, CHANNELS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    mass = gl.zeros([1, ROWS, 1], gl.float32, LAYOUT)
    return mass - float("inf"), mass, gl.zeros([1, ROWS, CHANNELS], gl.float32, LAYOUT)


@gluon.jit
def shift(top: gl.tensor) -> gl.tensor:
    """What to subtract before exponentiating, so that nothing gives 0 and not NaN."""
    return gl.where(top == -float("inf"), 0.0, top)


@gluon.jit
def cleared(values: gl.tensor, logs: gl.tensor) -> gl.tensor:
    """A word at a time, which LLVM would not do."""
    PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    CONSTRAINTS: gl.constexpr = "=r,r,r" if PACK == 1 else "=r,r,r,r"
    keep = gl.where(logs == -float("inf"), 0, -1)
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", CONSTRAINTS, [values, keep], values.dtype, True, PACK)


@gluon.jit
def absorb(total: gl.tuple, values: gl.tensor, logs: gl.tensor, factors: gl.tensor = 1.0) -> gl.tuple:
    """An empty part's values, which `factors` multiply, must be finite or `cleared`."""
    top = gl.maximum(total[0], gl.max(logs, 0)[None, :, :])
    weights, decay = gl.exp2(logs - shift(top)), gl.exp2(total[0] - shift(top))
    terms = values.to(gl.float32) * (weights * factors)
    return top, total[1] * decay + gl.sum(weights, 0)[None, :, :], total[2] * decay + gl.sum(terms, 0)[None, :, :]


@gluon.jit
def as_part(total: gl.tuple, factor: gl.tensor) -> gl.tuple:
    top, mass, sums = total
    return sums * gl.where(mass == 0, 0.0, factor * reciprocal(mass)), top + log2(mass)
