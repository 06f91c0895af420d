"""The wgmma kernel's loading warps: SIDE 0 takes x and SIDE 1 the weight. Codes come by TMA, and scales by cp.async."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device import barriers, cluster_sum, tma
from ....device.arguments import Groups, Work
from ....device.fp8 import copy_scales
from ....device.groups import count_all, find_group
from ....device.overlap import admit_next_kernel, await_previous_kernel
from ....device.ptx import shared_base, unhoisted
from ....device.schedule import count_segments, locate, segment
from .operands import Operand, prefetch_rows, scale_pointers
from .signals import Ticket, free, full, write_ticket


@gluon.jit
def _count_tiles(work: Work, groups: Groups, S: gl.constexpr) -> Work:
    if S.counted:
        return Work(count_all(groups, S.tokens, S.formats.packed)[0], *work[1:])
    else:
        return work


@gluon.jit
def _make_ticket(work: Work, groups: Groups, index: gl.tensor, S: gl.constexpr) -> Ticket:
    tile, first, end = segment(work, index, S)
    group, first_tile, first_row, count = find_group(groups, tile // work.weight_tiles, S.tokens, S.formats.packed)
    token_tile, weight_tile = locate(work, tile - first_tile * work.weight_tiles, gl.cdiv(count, S.tokens))
    token = first_row + token_tile * S.tokens
    token_end = gl.minimum(token + S.tokens, first_row + count)
    return Ticket(end - first, token, token_end, first, group, weight_tile * S.width, tile)


@gluon.jit
def _rows(operand: Operand, ticket: Ticket, index: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """For rows of the tile: those of the operand, and whether they are needed. Gate rows come before up rows."""
    if SIDE == 0:
        return ticket.token + index, ticket.token + index < ticket.token_end
    elif S.gated:
        within, half = ticket.feature + index % S.width, operand.height // 2
        return index // S.width * half + within, within < half
    else:
        return ticket.feature + index, ticket.feature + index < operand.height


@gluon.jit
def _find_boxes(operand: Operand, ticket: Ticket, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Each one's map, first row and need, and a step's bytes.

    A second map has the box for an operand's last rows, as TMA is slow past the edge.
    """
    BOX: gl.constexpr = S.boxes[SIDE]
    HEIGHT: gl.constexpr = S.heights[SIDE]
    boxes: gl.tuple = ()
    loaded = 0
    for first in gl.static_range(0, HEIGHT, BOX):
        row, needed = _rows(operand, ticket, first, SIDE, S)
        needed = needed if first else gl.to_tensor(True)
        left = operand.height - row
        last = left == operand.height % BOX
        byte_map = gl.where(last, tma.find_map("tiled_fp8", 2 * SIDE + 1), tma.find_map("tiled_fp8", 2 * SIDE))
        boxes += ((byte_map, row, needed),)
        loaded += gl.where(needed, gl.where(last, left, BOX), 0)
    return boxes, loaded * (S.blocks * S.block_bytes[SIDE] // HEIGHT)


@gluon.jit
def _load_codes(
    boxes: gl.tuple, group: gl.tensor, block: gl.tensor, stage: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr
) -> None:
    PANELS: gl.constexpr = 1 if SIDE else S.formats.x_bytes
    start = shared_base() + S.ring_offsets[SIDE] + stage * (S.blocks * S.block_bytes[SIDE])
    for box in gl.static_range(len(boxes)):
        byte_map, row, needed = boxes[box]
        for panel in gl.static_range(S.blocks * PANELS):
            target = start + 128 * (panel * S.heights[SIDE] + box * S.boxes[SIDE])
            tma.load_box(target, byte_map, (group, row, 128 * (block * PANELS + panel)), full(stage, S), needed)


@gluon.jit
def _find_scales(operand: Operand, ticket: Ticket, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """For each 32 of a block's slots, the row of scales that a lane copies. Row 0 stands in where none is needed."""
    COUNT: gl.constexpr = S.heights[SIDE] // S.scale_rows[SIDE]
    found: gl.tuple = ()
    for first in gl.static_range(0, COUNT, 32):
        rows, needed = _rows(operand, ticket, (first + barriers.thread_index() % COUNT) * S.scale_rows[SIDE], SIDE, S)
        found += (unhoisted(gl.where(needed, rows >> operand.shift, 0)),)
    return found


@gluon.jit
def _load_scales(
    operand: Operand, group: gl.tensor, rows: gl.tuple, block: gl.tensor, stage: gl.tensor, width: gl.tensor,
    SIDE: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    COUNT: gl.constexpr = S.heights[SIDE] // S.scale_rows[SIDE]
    lane = barriers.thread_index()
    slots = shared_base() + S.scale_offsets[SIDE] + stage * (S.blocks * S.scale_bytes[SIDE]) + lane * S.slots[SIDE]
    for first in gl.static_range(0, S.blocks * COUNT, 32):
        blocks = block + first // COUNT + (lane // COUNT if COUNT < 32 and S.blocks > 1 else 0)
        pointers = scale_pointers(operand, group, rows[first % COUNT // 32], blocks)
        real = 128 * blocks < width if S.blocks > 1 else gl.to_tensor(True)
        active = lane < S.blocks * COUNT if S.blocks * COUNT < 32 else True
        copy_scales(slots + first * S.slots[SIDE], pointers, real, active)
    barriers.include_copies(full(stage, S))


@gluon.jit
def _prefetch(w: Operand, ticket: Ticket, width: gl.tensor, S: gl.constexpr) -> None:
    """What first fills the ring."""
    begin, end = ticket.first, ticket.first + gl.minimum(ticket.steps, S.stages)
    for first in range(0, S.features, 32):
        rows, needed = _rows(w, ticket, first + barriers.thread_index(), 1, S)
        prefetch_rows(w, ticket.group, rows, needed, 128 * S.blocks * begin, gl.minimum(128 * S.blocks * end, width))


@gluon.jit
def load(
    operand: Operand, work: Work, groups: Groups, width: gl.tensor, settled: gl.tensor, SIDE: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """A lone warp's instructions are slow enough to hold up the ring, so all that can be is done once for a segment."""
    tma.prefetch_map(tma.find_map("tiled_fp8", 2 * SIDE))
    tma.prefetch_map(tma.find_map("tiled_fp8", 2 * SIDE + 1))
    await_previous_kernel(S.counted)
    work = _count_tiles(work, groups, S)
    segments = count_segments(work, S)
    stage, phase = 0, 1
    for index in range(segments):
        ticket = _make_ticket(work, groups, index, S)
        boxes, nbytes = _find_boxes(operand, ticket, SIDE, S)
        scale_rows = _find_scales(operand, ticket, SIDE, S)
        admit_step = gl.where(index == segments - 1, gl.maximum(ticket.steps - work.lead, 0), -1)
        if SIDE == 0:
            write_ticket(index, ticket, S)
        if SIDE == 1 and not S.counted and not S.lab & 4 and (index == 0) & (settled == 0):
            _prefetch(operand, ticket, width, S)
        if SIDE == 0 or settled == 0:
            await_previous_kernel(True)
        for step in range(ticket.steps):
            if SIDE == 0 and step == admit_step:
                admit_next_kernel(True)
            barriers.await_phase(free(stage, S), phase)
            block = (ticket.first + step) * S.blocks
            if not S.lab & 2:
                _load_codes(boxes, ticket.group * operand.grouped, block, stage, SIDE, S)
            if len(operand.scales) and not S.lab & 1:
                _load_scales(operand, ticket.group, scale_rows, block, stage, width, SIDE, S)
            barriers.arrive_expecting(full(stage, S), 0 if S.lab & 2 else nbytes)
            stage, phase = barriers.advance(stage, phase, S.stages)
    if S.single_tile:
        cluster_sum.stand_by(S)
    else:
        barriers.await_phase(free(stage, S), phase)
        if SIDE == 0:
            write_ticket(segments, Ticket(*(gl.to_tensor(0),) * 7), S)
        barriers.arrive(full(stage, S), True)
