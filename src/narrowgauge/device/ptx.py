"""What the modules that go below Gluon have in common."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def execute(TEXT: gl.constexpr) -> None:
    gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, False, 1)


@gluon.jit
def shared_base() -> gl.tensor:
    """The address of the block's dynamic shared memory, where Gluon's own buffers lie too."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)
