"""Running beside the previous kernel: the two signals of programmatic dependent launch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@gluon.jit
def admit_next_kernel(OVERLAP: gl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@gluon.jit
def await_previous_kernel(OVERLAP: gl.constexpr) -> None:
    """Nothing but a prepared weight may be read, and nothing written, before this."""
    if OVERLAP:
        gdc_wait()
