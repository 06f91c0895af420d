"""Rows of x that lie anywhere. TMA cannot fetch those, so a warp copies them, into the layout that TMA would give."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import barriers, warp_memory
from .arguments import Gather
from .ptx import pinned, unhoisted
from .views import cell, moved


@gluon.jit
def source_rows(gather: Gather, rows: gl.tensor, end: gl.tensor) -> gl.tensor:
    """Those of x, for rows of the product. The last one stands in from the `end` on."""
    if len(gather):
        rows = gl.minimum(rows, end - 1)
        return (gl.load(cell(gather.slots, (rows,))) if len(gather.slots) else rows) // gather.share
    else:
        return rows


@gluon.jit
def find_rows(gather: Gather, token: gl.tensor, end: gl.tensor, TOKENS: gl.constexpr) -> gl.tuple:
    """Of a tile, 32 at a time, with one in each lane."""
    found: gl.tuple = ()
    for first in gl.static_range(0, TOKENS, 32):
        found += (unhoisted(source_rows(gather, token + first + barriers.thread_index(), end)),)
    return found


@gluon.jit
def _from_lane(values: gl.tensor, lanes: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [values, lanes], gl.int32, False, 1
    )


@gluon.jit
def copy_rows(
    target: gl.tensor, x: gl.tensor, stride: gl.tensor, rows: gl.tuple, count: gl.tensor, byte: gl.tensor,
    end: gl.tensor, TOKENS: gl.constexpr, PANELS: gl.constexpr,
) -> None:  # fmt: skip
    """Panels of 128 bytes from each row, starting at a `byte`. Zeros follow the 16 bytes that hold a row's `end`."""
    lane = barriers.thread_index()
    byte += lane % 8 * 16
    start, near = x.to(gl.pointer_type(gl.uint8)) + byte, target + lane // 8 * 128 + (lane % 8 ^ lane // 8) * 16
    nears = pinned(near), pinned(near ^ 64)
    for part in gl.static_range(len(rows)):
        if part == 0 or count > 32 * part:
            for row in gl.static_range(0, min(TOKENS, 32), 4):
                source = moved(start, _from_lane(rows[part], lane // 8 + row), stride)
                for panel in gl.static_range(PANELS):
                    place = nears[row // 4 % 2] + 128 * (panel * TOKENS + 32 * part + row)
                    warp_memory.copy(place, source + 128 * panel, byte + 128 * panel < end, True)
