"""Rows of x that lie anywhere. TMA cannot fetch those, so two warps copy them, into the layout that TMA would give."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import barriers, warp_memory
from .arguments import Gather
from .ptx import pinned, unhoisted
from .views import cell


@gluon.jit
def source_rows(gather: Gather, rows: gl.tensor, end: gl.tensor) -> gl.tensor:
    """Those of x, for rows of the product. The last one stands in from the `end` on."""
    if len(gather):
        rows = gl.minimum(rows, end - 1)
        return (gl.load(cell(gather.slots, (rows,))) if len(gather.slots) else rows) // gather.share
    else:
        return rows


@gluon.jit
def own_row(half: gl.tensor) -> gl.tensor:
    """Of each 64, the one that a lane keeps. The warps, which are a `half` each, take four rows in turn."""
    lane = barriers.thread_index() % 32
    return lane % 8 * 8 + 4 * half + lane // 8


@gluon.jit
def find_rows(gather: Gather, token: gl.tensor, end: gl.tensor, half: gl.tensor, TOKENS: gl.constexpr) -> gl.tuple:
    found: gl.tuple = ()
    for first in gl.static_range(0, TOKENS, 64):
        found += (unhoisted(source_rows(gather, token + first + own_row(half), end)),)
    return found


@gluon.jit
def _among_eight(values: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 0x181f, -1;", "=r,r,r", [values, gl.to_tensor(LANE)], gl.int32, False, 1
    )


@gluon.jit
def copy_rows(
    target: gl.tensor, x: gl.tensor, stride: gl.tensor, rows: gl.tuple, count: gl.tensor, half: gl.tensor,
    byte: gl.tensor, end: gl.tensor, TOKENS: gl.constexpr, PANELS: gl.constexpr,
) -> None:  # fmt: skip
    """Panels of 128 bytes from each row, starting at a `byte`. Zeros follow the 16 bytes that hold a row's `end`.

    All shuffles come first. One after another with the copies, they would take 50 cycles each.
    """
    vector, row = barriers.thread_index() % 8, own_row(half) % 8
    byte += 16 * vector
    start, near = x.to(gl.pointer_type(gl.uint8)) + byte, pinned(target + 128 * row + 16 * (vector ^ row))
    for part in gl.static_range(len(rows)):
        if part == 0 or count > 64 * part:
            vectors, every = unhoisted(rows[part]) * (stride >> 4).to(gl.int32), 0
            offsets: gl.tuple = ()
            for lane in gl.static_range(min(TOKENS // 8, 8)):
                offsets += (_among_eight(vectors, lane),)
                every |= offsets[lane]
            place = pinned(near + (every & unhoisted(count) >> 31))  # adds 0, but ptxas cannot sink a shuffle past it
            for lane in gl.static_range(len(offsets)):
                source = gl.inline_asm_elementwise(
                    "mad.wide.u32 $0, $1, 16, $2;", "=l,r,l", [offsets[lane], start], gl.int64, True, 1
                )
                active = 64 * part + 8 * lane < count - row if TOKENS <= 64 else True
                for panel in gl.static_range(PANELS):
                    within = 128 * (panel * TOKENS + 64 * part + 8 * lane)
                    warp_memory.copy(place + within, source + 128 * panel, byte + 128 * panel < end, active)
