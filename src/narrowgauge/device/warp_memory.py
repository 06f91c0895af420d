"""Shared memory that only one warp touches, addressed directly.

Gluon puts a block-wide barrier around every use of its buffers. That makes a block's warps load together and then
multiply together, at half the speed that they reach out of step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .ptx import execute


@gluon.jit
def copy(addresses: gl.tensor, pointers: gl.tensor, real: gl.tensor, active: gl.tensor) -> None:
    """Start copying 16 bytes in each `active` lane: zeros, unless they are `real`."""
    gl.inline_asm_elementwise(
        "{ .reg .pred skip, go; setp.eq.b32 skip, $3, 0; setp.ne.b32 go, $4, 0;"
        "@go cp.async.cg.shared.global [$1], [$2], 16, skip; }",
        "=r,r,l,r,r", [addresses, pointers, real.to(gl.int32), active.to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def commit() -> None:
    execute("cp.async.commit_group;")


@gluon.jit
def converge() -> None:
    """Order the lanes' accesses before this with those after."""
    execute("bar.warp.sync -1;")


@gluon.constexpr_function
def _wait_text(pending: int) -> str:
    return f"cp.async.wait_group {pending};"


@gluon.jit
def wait(PENDING: gl.constexpr) -> None:
    """Until all but the last PENDING commits have arrived, for every lane."""
    execute(_wait_text(PENDING))
    converge()


@gluon.jit
def _load_four(TEXT: gl.constexpr, addresses: gl.tensor) -> gl.tuple:
    words = gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,r", [addresses], (gl.int32,) * 4, False, 1)
    return words[0], words[1], words[2], words[3]


@gluon.jit
def load_words(addresses: gl.tensor) -> gl.tuple:
    return _load_four("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", addresses)


@gluon.jit
def load_matrices(addresses: gl.tensor) -> gl.tuple:
    """Four 8x8 matrices as MMA fragments. Lane 8m + r gives the address of matrix m's row r."""
    return _load_four("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", addresses)


@gluon.jit
def load_pair(addresses: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Two neighbouring values, along a new last axis."""
    if DTYPE.primitive_bitwidth == 32:
        pair = gl.inline_asm_elementwise(
            "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r", [addresses], (gl.int32,) * 2, False, 1
        )
    else:
        TEXT: gl.constexpr = (
            "ld.shared.v2.b16 {$0, $1}, [$2];" if DTYPE.primitive_bitwidth == 16 else "ld.shared.v2.u8 {$0, $1}, [$2];"
        )
        pair = gl.inline_asm_elementwise(TEXT, "=h,=h,r", [addresses], (gl.int16,) * 2, False, 1)
    return gl.join(pair[0], pair[1]).to(DTYPE, bitcast=DTYPE.is_floating())
