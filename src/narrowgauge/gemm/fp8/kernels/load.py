"""The wgmma kernel's loading warps: SIDE 0 takes x and SIDE 1 the weight.

Codes come by TMA, and so do scales that lie together. Others come by cp.async.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device import barriers, cluster_sum, tma
from ....device.fp8 import copy_scales
from ....device.gather import copy_rows, find_rows, own_row
from ....device.overlap import admit_next_kernel, await_previous_kernel
from ....device.ptx import shared_base, unhoisted
from ....device.views import moved
from .operands import Operand, prefetch_rows, scale_pointers
from .signals import Ticket, await_ticket, free, full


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
    operand: Operand, boxes: gl.tuple, ticket: Ticket, step: gl.tensor, stage: gl.tensor,
    SIDE: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """In a `ragged` product, a map has a plane that starts at each sector. A short block reads in front of its plane,
    where there are zeros, in place of the next group's codes.
    """
    SIZE: gl.constexpr = 1 if SIDE else S.formats.x_bytes
    start = shared_base() + S.ring_offsets[SIDE] + stage * (S.blocks * S.block_bytes[SIDE])
    plane, byte = ticket.group * operand.grouped, (ticket.first + step) * (128 * S.blocks * SIZE)
    if S.ragged:
        plane, byte = (ticket.tile >> 3) + 4 * step, gl.where(step == ticket.steps - 1, -32 * (ticket.tile & 7), 0)
    for box in gl.static_range(len(boxes)):
        byte_map, row, needed = boxes[box]
        for panel in gl.static_range(S.blocks * SIZE):
            target = start + 128 * (panel * S.heights[SIDE] + box * S.boxes[SIDE])
            tma.load_box(target, byte_map, (plane, row, byte + 128 * panel), full(stage, S), needed)


@gluon.jit
def _gather(
    x: Operand, rows: gl.tuple, count: gl.tensor, block: gl.tensor, stage: gl.tensor, width: gl.tensor,
    SIDE: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """Each loading warp takes half of x's rows, and their scales."""
    SIZE: gl.constexpr = S.formats.x_bytes
    start, stride = shared_base() + S.ring_offsets[0] + stage * (S.blocks * S.block_bytes[0]), x.codes.strides[1]
    copy_rows(
        start, x.codes.start, stride, rows, count, SIDE, 128 * SIZE * block, SIZE * width, S.tokens, S.blocks * SIZE
    )
    if len(x.scales):
        slots = shared_base() + S.scale_offsets[0] + stage * (S.blocks * S.scale_bytes[0]) + own_row(SIDE) * S.slots[0]
        for later in gl.static_range(S.blocks):
            for part in gl.static_range(len(rows)):
                place, pointers = (
                    slots + later * S.scale_bytes[0] + 64 * part * S.slots[0],
                    scale_pointers(x, 0, rows[part], block + later),
                )
                copy_scales(place, pointers, 128 * (block + later) < width, own_row(SIDE) < count - 64 * part)
    barriers.include_copies(full(stage, S), True)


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
    active = lane < S.blocks * COUNT if S.blocks * COUNT < 32 else True
    slots = shared_base() + S.scale_offsets[SIDE] + stage * (S.blocks * S.scale_bytes[SIDE]) + lane * S.slots[SIDE]
    for first in gl.static_range(0, S.blocks * COUNT, 32):
        blocks = block + first // COUNT + (lane // COUNT if COUNT < 32 and S.blocks > 1 else 0)
        pointers = scale_pointers(operand, group, rows[first % COUNT // 32], blocks)
        real = 128 * blocks < width if S.blocks > 1 else gl.to_tensor(True)
        copy_scales(slots + first * S.slots[SIDE], pointers, real, active)
    barriers.include_copies(full(stage, S), active)


@gluon.jit
def _find_run(operand: Operand, ticket: Ticket, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """The start and the bytes of the tile's scales for the first block, in whole aligned 16 bytes."""
    if SIDE == 0:
        first, end = ticket.token & -4, ticket.token_end
    else:
        first, end = ticket.feature, gl.minimum(ticket.feature + S.features, operand.height)
    return scale_pointers(operand, ticket.group, first, gl.to_tensor(0)), 4 * (end - first + 3 & -4)


@gluon.jit
def _load_run(
    operand: Operand, run: gl.tuple, block: gl.tensor, stage: gl.tensor, width: gl.tensor, SIDE: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """Past the last block, whose codes are zeros, its scales stand in."""
    for later in gl.static_range(S.blocks):
        slots = shared_base() + S.scale_offsets[SIDE] + (stage * S.blocks + later) * S.scale_bytes[SIDE]
        real = gl.minimum(block + later, width - 1 >> 7) if later else block
        tma.load_bytes(slots, moved(run[0], real, operand.scales.strides[2]), run[1], full(stage, S))


@gluon.jit
def _prefetch(w: Operand, ticket: Ticket, width: gl.tensor, S: gl.constexpr) -> None:
    """What first fills the ring."""
    begin, end = ticket.first, ticket.first + gl.minimum(ticket.steps, S.stages)
    for first in range(0, S.features, 32):
        rows, needed = _rows(w, ticket, first + barriers.thread_index(), 1, S)
        prefetch_rows(w, ticket.group, rows, needed, 128 * S.blocks * begin, gl.minimum(128 * S.blocks * end, width))


@gluon.jit
def load(
    x: Operand, operand: Operand, width: gl.tensor, settled: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr
) -> None:
    """A lone warp's instructions are slow enough to hold up the ring, so all that can be is done once for a segment."""
    BOXED: gl.constexpr = SIDE == 1 or not S.gathers
    tma.prefetch_map(tma.find_map("tiled_fp8", 2 * SIDE))
    tma.prefetch_map(tma.find_map("tiled_fp8", 2 * SIDE + 1))
    index, stage, phase = 0, 0, 1
    ticket = await_ticket(index, S)
    while ticket.steps > 0:
        boxes, nbytes = _find_boxes(operand, ticket, SIDE, S)
        if S.bulk_scales[SIDE]:
            scale_rows = _find_run(operand, ticket, SIDE, S)
            nbytes += S.blocks * scale_rows[1]
        else:
            scale_rows = _find_scales(operand, ticket, SIDE, S)
        if SIDE == 1 and not S.counted and not S.ragged and (index == 0) & (settled == 0):
            _prefetch(operand, ticket, width, S)
        if SIDE == 0 or S.gathers or settled == 0:
            await_previous_kernel(True)
        if S.gathers:
            rows = find_rows(x.gather, ticket.token, ticket.token_end, SIDE, S.tokens)
        for step in range(ticket.steps):
            if SIDE == 0 and step == ticket.admit_step:
                admit_next_kernel(True)
            block = (ticket.first + step) * S.blocks
            barriers.await_phase(free(stage, S), phase)
            if BOXED:
                _load_codes(operand, boxes, ticket, step, stage, SIDE, S)
            if S.bulk_scales[SIDE]:
                _load_run(operand, scale_rows, block, stage, width, SIDE, S)
            elif BOXED and len(operand.scales):
                _load_scales(operand, ticket.group, scale_rows, block, stage, width, SIDE, S)
            if S.gathers:
                _gather(x, rows, ticket.token_end - ticket.token, block, stage, width, SIDE, S)
            barriers.arrive_expecting(full(stage, S), nbytes if BOXED else 0)
            stage, phase = barriers.advance(stage, phase, S.stages)
        index += 1
        ticket = await_ticket(index, S)
    if S.single_tile:
        cluster_sum.stand_by(S)
    else:
        barriers.await_phase(free(stage, S), phase)
        barriers.arrive(full(stage, S), True)
