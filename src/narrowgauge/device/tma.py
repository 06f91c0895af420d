"""TMA by address, which Gluon's own form does not allow: into any part of a buffer, and with any barrier.

A kernel takes its `runtime.binding.ByteMap`s as its first arguments. Boxes are 128 bytes wide, and arrive swizzled.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .upload import find_parameter


@gluon.jit
def find_map(KERNEL: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    return find_parameter(KERNEL, 5 * INDEX)  # each is five parameters


@gluon.jit
def prefetch_map(byte_map: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.tensormap [$1];", "=r,l", [byte_map], gl.int32, False, 1)


@gluon.constexpr_function
def _load_text(rank: int) -> str:
    corner = ", ".join(f"${4 + rank - axis}" for axis in range(rank))
    return (
        "{ .reg .pred p; elect.sync _|p, -1; setp.ne.and.b32 p, $4, 0, p;"
        f"@p cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f"[$1], [$2, {{{corner}}}], [$3]; }}"
    )


@gluon.constexpr_function
def _constraints(rank: int) -> str:
    return "=r,r,l,r,r" + ",r" * rank


@gluon.jit
def load_box(target: gl.tensor, byte_map: gl.tensor, corner: gl.tuple, barrier: gl.tensor, active: gl.tensor) -> None:
    """Once for each warp. Past the tensor's edge come zeros, but slowly."""
    operands = (target, byte_map, barrier, gl.to_tensor(active).to(gl.int32)) + corner
    gl.inline_asm_elementwise(_load_text(len(corner)), _constraints(len(corner)), operands, gl.int32, False, 1)


@gluon.jit
def load_bytes(target: gl.tensor, source: gl.tensor, nbytes: gl.tensor, barrier: gl.tensor) -> None:
    """Once for each warp, and with no map. Both addresses and the size are multiples of 16."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; elect.sync _|p, -1;"
        "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4]; }",
        "=r,r,l,r,r", [target, source, nbytes, barrier], gl.int32, False, 1,
    )  # fmt: skip
