"""Activations in fp32, short enough to hide in an epilogue. All of them keep a NaN."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .ptx import reciprocal


@gluon.jit
def _logistic(exponent: gl.tensor) -> gl.tensor:
    """1 / (1 + 2^exponent)."""
    return reciprocal(1.0 + gl.exp2(exponent))


@gluon.jit
def _normal_cdf(z: gl.tensor) -> gl.tensor:
    """From a polynomial fit to log2 of the tail, which puts GELU within 1e-6 at a third of the cost of erf."""
    size = gl.abs(z)
    fit = (3.2465776e-05 * size - 7.5303617e-04) * size + 7.9849493e-03
    fit = (((fit * size - 5.3189728e-02) * size - 4.5899013e-01) * size - 1.1511205) * size - 1.0
    tail = gl.where(size > 10.0, 0.0, gl.exp2(fit))
    return gl.where(z < 0.0, tail, 1.0 - tail)


@gluon.jit
def activate(z: gl.tensor, NAME: gl.constexpr) -> gl.tensor:
    # Not a global: those make Triton's cache key depend on which kernel was compiled first.
    LOG2_E: gl.constexpr = 1.4426950408889634
    if NAME == "relu":
        z = gl.where(z < 0.0, 0.0, z)
    elif NAME == "silu":
        z *= _logistic(z * -LOG2_E)
    elif NAME == "gelu":
        z *= _normal_cdf(z)
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        SLOPE: gl.constexpr = -2 * 0.7978845608028654 * LOG2_E
        z *= _logistic(z * (z * z * (0.044715 * SLOPE) + SLOPE))
    return z
