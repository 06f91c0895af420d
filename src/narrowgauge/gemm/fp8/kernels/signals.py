"""How the wgmma kernel's warps talk: by barriers, and by a *ticket* for each segment.

The loading warps await each ticket. For the multiplying warps it arrives with its segment's first stage. One without
steps ends the block.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device import barriers, warp_memory
from ....device.ptx import shared_base


class Ticket(NamedTuple):
    steps: Any
    token: Any
    token_end: Any
    first: Any  # of its steps
    group: Any
    feature: Any
    tile: Any  # or, in a `ragged` product, 8 times the sector at which K starts, plus those that its last block lacks
    admit_step: Any  # at which the next kernel may start, or -1


@gluon.jit
def _slot(index: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.tickets_offset + (index & S.tickets - 1) * 32


@gluon.jit
def write_ticket(index: gl.tensor, ticket: Ticket, S: gl.constexpr) -> None:
    """By each of the two storing warps."""
    steps, token, token_end, first, group, feature, tile, admit_step = ticket
    gl.inline_asm_elementwise(
        "{ .reg .pred p; elect.sync _|p, -1;"
        "@p st.shared.v4.b32 [$1], {$2, $3, $4, $5}; @p st.shared.v4.b32 [$1 + 16], {$6, $7, $8, $9};"
        "@p mbarrier.arrive.shared.b64 _, [$10]; }",
        "=r,r,r,r,r,r,r,r,r,r,r",
        [_slot(index, S), steps, token, token_end, first, group, feature // 8, tile, admit_step, issued(index, S)],
        gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def read_ticket(index: gl.tensor, S: gl.constexpr) -> Ticket:
    steps, token, token_end, first = warp_memory.load_words(_slot(index, S))
    group, eights, tile, admit_step = warp_memory.load_words(_slot(index, S) + 16)
    return Ticket(steps, token, token_end, first, group, 8 * eights, tile, admit_step)  # Gluon sees the alignment


@gluon.jit
def await_ticket(index: gl.tensor, S: gl.constexpr) -> Ticket:
    barriers.await_phase(issued(index, S), index // S.tickets & 1)
    return read_ticket(index, S)


@gluon.jit
def full(stage: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Two warps arrive at each of these. After the last stage comes the one that says the staged result has left."""
    return shared_base() + S.barriers_offset + 8 * stage


@gluon.jit
def free(stage: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """The multiplying warps arrive at these. After the last stage comes the one that says a result is staged."""
    return full(stage + S.stages + 1, S)


@gluon.jit
def issued(index: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return free(S.stages + 1 + (index & S.tickets - 1), S)
