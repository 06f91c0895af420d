"""What the modules that go below Gluon have in common."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def execute(TEXT: gl.constexpr) -> None:
    gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, False, 1)


@gluon.jit
def log2(x: gl.tensor) -> gl.tensor:
    """Within 2^-22, in one instruction where Gluon's takes thirty."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def pinned(address: gl.tensor) -> gl.tensor:
    """Opaque to LLVM, so that constants added to it stay immediates and do not each take a register."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [address], gl.int32, True, 1)


@gluon.jit
def unhoisted(value: gl.tensor) -> gl.tensor:
    """LLVM moves no work across this: not out of a loop to hold registers all through it, nor down to its use."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [gl.to_tensor(value)], gl.int32, False, 1)


@gluon.jit
def declare_shared_memory() -> None:
    """There is no `shared_base` unless Gluon itself uses shared memory. This overwrites the first word."""
    word = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    word.store(gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def shared_base() -> gl.tensor:
    """The address of the block's dynamic shared memory, where Gluon's own buffers lie too."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)
