"""From the wgmma kernel's totals to the result.

A block with a single tile sums it across its cluster. Otherwise it *stages* each finished tile in shared memory and
goes on multiplying, while two further warps store that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device import cluster_sum, epilogue, warp_memory
from ....device.arguments import Groups, Target
from ....device.groups import count_all, read_count
from ....device.ptx import pinned, shared_base, unhoisted
from ....device.registers import cut
from .operands import target_of_group
from .signals import Ticket


@gluon.jit
def _by_token(total: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return total.permute(1, 0) if S.swapped else total


@gluon.jit
def _put(values: gl.tensor, start: gl.tensor, PART: gl.constexpr, PITCH: gl.constexpr, S: gl.constexpr) -> None:
    """A part's [token, feature] into its place in a matrix in shared memory."""
    LAYOUT: gl.constexpr = values.type.layout
    SIZE: gl.constexpr = values.dtype.primitive_bitwidth // 8
    token = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    feature = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    # Split into what differs between threads, and a constant for each register.
    if S.swapped:
        near, far = (token & 6) * PITCH + (feature & ~8) * SIZE, (token & ~6) * PITCH + (feature & 8) * SIZE
        bits = values.to(gl.int16, bitcast=True) if SIZE == 2 else values
        warp_memory.store(pinned(unhoisted(start) + near) + (far + PART * S.left * SIZE), bits, True, 1)
    else:
        near, far = (token & ~8) * PITCH + (feature & 6) * SIZE, (token & 8) * PITCH + (feature & ~6) * SIZE
        warp_memory.store(pinned(unhoisted(start) + near) + (far + PART * S.left * PITCH), values, True, 2)


@gluon.constexpr_function
def _rows_layout(features: int, vector: int, warps: int) -> gl.BlockedLayout:
    lanes = min(features // vector, 32)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _addresses(
    start: gl.tensor, SHAPE: gl.constexpr, PITCH: gl.constexpr, SIZE: gl.constexpr, IO: gl.constexpr
) -> gl.tensor:
    token, feature = gl.arange(0, SHAPE[0], gl.SliceLayout(1, IO)), gl.arange(0, SHAPE[1], gl.SliceLayout(0, IO))
    return start + token[:, None] * PITCH + feature[None, :] * SIZE


@gluon.jit
def finish_share(totals: gl.tuple, ticket: Ticket, target: Target, FINISH: gl.constexpr, S: gl.constexpr) -> None:
    """Each block of the cluster totals and stores some of the tile's tokens."""
    SHAPE: gl.constexpr = [S.tokens // S.cluster, S.width]
    IO: gl.constexpr = _rows_layout(S.width, 4, S.warps)
    first = gl.program_id(0) % S.cluster * SHAPE[0]
    corner = ticket.token + first, ticket.token_end, ticket.feature, 0
    operands = epilogue.fetch_operands(target, corner, SHAPE, IO, IO, FINISH)
    cluster_sum.meet_teams(S)  # other warps may still be reading the ring
    for part in gl.static_range(S.parts):
        _put(_by_token(totals[part], S), shared_base(), part, S.sum_pitch, S)
    cluster_sum.announce(S)
    sums: gl.tuple = ()
    for half in gl.static_range(FINISH.halves):
        addresses = _addresses(shared_base() + first * S.sum_pitch + 4 * half * S.width, SHAPE, S.sum_pitch, 4, IO)
        total = cluster_sum.load_remote(addresses, 0)
        for block in gl.static_range(1, S.cluster):
            total += cluster_sum.load_remote(addresses, block)
        sums += (total,)
    epilogue.finish(sums, operands, target, corner, IO, FINISH)
    cluster_sum.leave(S)


@gluon.jit
def _stage_part(
    sums: gl.tuple, ticket: Ticket, target: Target, PART: gl.constexpr, FINISH: gl.constexpr, S: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = sums[0].type.layout
    if S.swapped:
        corner = ticket.token, ticket.token_end, ticket.feature + PART * S.left, 0
    else:
        corner = ticket.token + PART * S.left, ticket.token_end, ticket.feature, 0
    operands = epilogue.fetch_operands(target, corner, sums[0].shape, LAYOUT, LAYOUT, FINISH)
    values = epilogue.result(sums, operands, target, 0, FINISH)
    _put(values, shared_base() + S.staged_offset, PART, S.staged_pitch, S)


@gluon.jit
def stage_tile(totals: gl.tuple, ticket: Ticket, target: Target, FINISH: gl.constexpr, S: gl.constexpr) -> None:
    if S.gated and S.swapped:
        _stage_part((_by_token(totals[0], S), _by_token(totals[1], S)), ticket, target, 0, FINISH, S)
    else:
        for part in gl.static_range(S.parts):
            _stage_part(cut(_by_token(totals[part], S), FINISH.halves, 1), ticket, target, part, FINISH, S)


@gluon.constexpr_function
def _store_layout(width: int, itemsize: int, aligned: bool) -> gl.BlockedLayout:
    return _rows_layout(width, (16 if aligned else 4) // itemsize, 2)


@gluon.jit
def zero_unused(groups: Groups, zeroed: gl.tensor, target: Target, group_stride: gl.tensor, S: gl.constexpr) -> None:
    """The rows past the counts, if they are among the first `zeroed` of all groups'. The blocks take them in turn."""
    IO: gl.constexpr = gl.BlockedLayout([1, 16 // S.out_bytes if S.aligned else 1], [1, 32], [1, 2], [1, 0])
    zeros = gl.zeros([1, 256 * IO.size_per_thread[1]], target.out.dtype.element_ty, IO)
    first = count_all(groups, S.tokens, True)[1] if S.formats.packed else 0
    for index in range(first + gl.program_id(0), zeroed, gl.num_programs(0)):
        group, row = index // groups.rows, index % groups.rows
        if S.formats.packed or row >= read_count(groups, group):
            for feature in range(0, target.half, zeros.shape[1]):
                epilogue.store(zeros, target_of_group(target, group, group_stride), (row, row + 1, feature, 0), 0)


@gluon.jit
def store_tile(ticket: Ticket, target: Target, S: gl.constexpr) -> None:
    IO: gl.constexpr = _store_layout(S.width, S.out_bytes, S.aligned)
    SHAPE: gl.constexpr = [min(4 * IO.threads_per_warp[0], S.tokens), S.width]
    handed_over = ticket.first > 0 if S.stream else False
    for first in range(0, gl.where(handed_over, 0, ticket.token_end - ticket.token), SHAPE[0]):
        start = shared_base() + S.staged_offset + first * S.staged_pitch
        addresses = _addresses(start, SHAPE, S.staged_pitch, S.out_bytes, IO)
        values = warp_memory.load(addresses, target.out.dtype.element_ty, IO.size_per_thread[1])
        epilogue.store(values, target, (ticket.token + first, ticket.token_end, ticket.feature, 0), 0)
