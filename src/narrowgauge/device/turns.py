"""Two warpgroups use the tensor cores in turn, so that one multiplies while the other works on its product.

Left to themselves they fall into step, and then the tensor cores idle while both do that work. With one warpgroup these
functions do nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def own_warpgroup() -> gl.tensor:
    """The shuffle tells ptxas that a warp agrees on it."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 7; shfl.sync.idx.b32 $0, t, 0, 31, -1; }",
        "=r", [], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _signal(TEXT: gl.constexpr, warpgroup: gl.tensor) -> None:
    if gl.num_warps() == 8:
        gl.inline_asm_elementwise(TEXT, "=r,r", [13 + warpgroup], gl.int32, False, 1)  # Triton numbers its own from 0


@gluon.jit
def await_turn(warpgroup: gl.tensor) -> None:
    _signal("bar.sync $1, 256;", warpgroup)


@gluon.jit
def pass_turn(warpgroup: gl.tensor) -> None:
    _signal("bar.arrive $1, 256;", 1 - warpgroup)


@gluon.jit
def begin_turns(warpgroup: gl.tensor) -> None:
    if warpgroup == 1:
        pass_turn(warpgroup)


@gluon.jit
def end_turns(warpgroup: gl.tensor) -> None:
    if warpgroup == 0:
        await_turn(warpgroup)
