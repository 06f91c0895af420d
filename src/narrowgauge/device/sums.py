"""Sums that Gluon has no name for."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def running_sum(values: gl.tensor) -> gl.tensor:
    """Of a vector, with each element's own value."""
    return gl.associative_scan(values, 0, _add)
