"""What any thread can tell its block by the next barrier, through three words of shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.ptx import shared_base


@gluon.jit
def report_stale(turn: gl.tensor, stale: gl.tensor, S: gl.constexpr) -> None:
    """That this turn's speculation failed. Turns count from 1."""
    warp_memory.store(shared_base() + S.reports_offset, gl.to_tensor(turn), stale, 1)


@gluon.jit
def was_stale(turn: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return warp_memory.load(shared_base() + S.reports_offset, gl.int32, 1) == turn


@gluon.jit
def forget_lost(S: gl.constexpr) -> None:
    warp_memory.store(shared_base() + S.reports_offset + 4, gl.to_tensor(2**31 - 1), True, 1)
    warp_memory.store(shared_base() + S.reports_offset + 8, gl.to_tensor(-1), True, 1)


@gluon.jit
def report_lost(positions: gl.tensor, lost: gl.tensor, S: gl.constexpr) -> None:
    """Tokens whose page is bad. The first and the last of them are kept."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0;"
        "@p red.shared.min.s32 [$1 + 4], $2; @p red.shared.max.s32 [$1 + 8], $2; }",
        "=r,r,r,r", [shared_base() + S.reports_offset, positions, lost.to(gl.int32)], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def lost_between(begin: gl.tensor, end: gl.tensor, S: gl.constexpr) -> gl.tensor:
    first = warp_memory.load(shared_base() + S.reports_offset + 4, gl.int32, 1)
    last = warp_memory.load(shared_base() + S.reports_offset + 8, gl.int32, 1)
    return gl.maximum(begin, first) < gl.minimum(end, last + 1)
