"""How the wgmma kernel's warps talk: by barriers, and by a *ticket* for each segment.

Only the loading warps work out the schedule. A ticket arrives with its segment's first stage, and one without steps
ends the block.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device import warp_memory
from ....device.ptx import shared_base


class Ticket(NamedTuple):
    steps: Any
    token: Any
    token_end: Any
    first: Any  # of its steps
    group: Any
    feature: Any
    tile: Any


@gluon.jit
def _slot(index: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.tickets_offset + (index & (S.barriers_offset - S.tickets_offset) // 32 - 1) * 32


@gluon.jit
def write_ticket(index: gl.tensor, ticket: Ticket, S: gl.constexpr) -> None:
    steps, token, token_end, first, group, feature, tile = ticket
    gl.inline_asm_elementwise(
        "{ .reg .pred p; elect.sync _|p, -1;"
        "@p st.shared.v4.b32 [$1], {$2, $3, $4, $5}; @p st.shared.v4.b32 [$1 + 16], {$6, $7, $8, $8}; }",
        "=r,r,r,r,r,r,r,r,r", [_slot(index, S), steps, token, token_end, first, group, feature // 8, tile],
        gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def read_ticket(index: gl.tensor, S: gl.constexpr) -> Ticket:
    steps, token, token_end, first = warp_memory.load_words(_slot(index, S))
    group, eights, tile, _ = warp_memory.load_words(_slot(index, S) + 16)
    return Ticket(steps, token, token_end, first, group, 8 * eights, tile)  # so that Gluon knows the alignment


@gluon.jit
def full(stage: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Two warps arrive at each of these. After the last stage comes the one that says the staged result has left."""
    return shared_base() + S.barriers_offset + 8 * stage


@gluon.jit
def free(stage: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """The multiplying warps arrive at these. After the last stage comes the one that says a result is staged."""
    return full(stage + S.stages + 1, S)
