"""Floats as integers of the same order, which can be searched bit by bit and always have a largest."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def ordered(values: gl.tensor) -> gl.tensor:
    """fp32 to uint32. NaN comes after infinity."""
    bits = gl.where(values == 0.0, 0.0, values).to(gl.int32, bitcast=True)  # the two zeros tie
    keys = bits ^ (bits >> 31 | -(1 << 31))
    return gl.where(values != values, -1, keys).to(gl.uint32, bitcast=True)


@gluon.jit
def unordered(keys: gl.tensor) -> gl.tensor:
    bits = keys.to(gl.int32, bitcast=True)
    return (bits ^ (~bits >> 31 | -(1 << 31))).to(gl.float32, bitcast=True)
