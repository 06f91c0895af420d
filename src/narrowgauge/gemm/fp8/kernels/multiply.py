"""The wgmma kernel's main loop.

The tensor cores add FP8 products in too few bits, so each block of 128 columns starts from zero, and is then scaled
into fp32 totals. One warpgroup does that while the other multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ....device import barriers, turns
from ....device.fp8 import load_widened, named_dtype, read_scales
from ....device.ptx import pinned, shared_base
from ....runtime.compat import await_products, reinterpret
from .signals import Ticket, free, full


@gluon.constexpr_function
def _mma(warps: int, columns: int, itemsize: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 32 // itemsize])


@gluon.jit
def _operand(
    memory: gl.shared_memory_descriptor, slot: gl.tensor, PART: gl.constexpr, SIDE: gl.constexpr, S: gl.constexpr
) -> gl.shared_memory_descriptor:
    """`slot` counts blocks round the ring."""
    DTYPE: gl.constexpr = named_dtype(S.formats.w if SIDE else S.formats.x)
    UNIT: gl.constexpr = S.operand_bytes[SIDE]
    SHAPE: gl.constexpr = [S.shared_bytes // UNIT, UNIT // (16 * DTYPE.primitive_bitwidth), 128]
    units = reinterpret(memory, DTYPE, SHAPE, gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth, 2))
    return units.index(S.ring_offsets[SIDE] // UNIT + slot * (S.block_bytes[SIDE] // UNIT) + PART)


@gluon.jit
def _widened_weight(slot: gl.tensor, PART: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    row, column = gl.arange(0, S.left, gl.SliceLayout(1, A))[:, None], gl.arange(0, 128, gl.SliceLayout(0, A))[None, :]
    start = shared_base() + S.ring_offsets[1] + slot * S.block_bytes[1] + PART * S.operand_bytes[1]
    near = pinned(start + (row & ~8) * 128 + (row & 7) * 16 + (column & 6))
    addresses = (near ^ column & -16) + ((column & 8) + (row & 8) * 128)
    return load_widened(addresses, S.formats.w, S.formats.x, 2, True)


@gluon.jit
def _start_product(
    memory: gl.shared_memory_descriptor, slot: gl.tensor, PART: gl.constexpr, spent: gl.tensor, never: gl.tensor,
    S: gl.constexpr,
) -> gl.base_value:  # fmt: skip
    """In the registers of a `spent` product. If ptxas knew that it is `never` added, it would take more, and spill."""
    MMA: gl.constexpr = spent.type.layout
    if S.formats.x_scales is None:
        left = _widened_weight(slot, PART, MMA, S)
    else:
        left = _operand(memory, slot, PART, 1 if S.swapped else 0, S)
    right = _operand(memory, slot, 0, 0 if S.swapped else 1, S).permute((1, 0))
    return warpgroup_mma(left, right, spent, use_acc=never, is_async=True)


@gluon.jit
def _read_scales(
    slot: gl.tensor, lag: gl.tensor, PART: gl.constexpr, SIDE: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """To broadcast against a product."""
    KIND: gl.constexpr = S.formats.w_scales if SIDE else S.formats.x_scales
    ROWS: gl.constexpr = S.scale_rows[SIDE]
    start = shared_base() + S.scale_offsets[SIDE] + slot * S.scale_bytes[SIDE] + lag
    if S.swapped == (SIDE == 1):
        row = PART * S.left + gl.arange(0, S.left, gl.SliceLayout(1, MMA))
        return read_scales(start + row // ROWS * S.slots[SIDE], KIND, 1)[:, None]
    else:
        row = gl.arange(0, S.right, gl.SliceLayout(0, MMA))
        if ROWS == 1:
            scales = read_scales(pinned(start + (row & 6) * S.slots[SIDE]) + (row & ~6) * S.slots[SIDE], KIND, 2)
        else:
            scales = gl.full_like(row, 1, dtype=gl.float32) * read_scales(start, KIND, 1)
            for box in gl.static_range(1, S.right // ROWS):  # the compiler knows each register's box
                scales = gl.where(row // ROWS == box, read_scales(start + box * S.slots[SIDE], KIND, 1), scales)
        return scales[None, :]


@gluon.jit
def _fma(product: gl.tensor, scales: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Impure, so that it does not sink below the next wgmma and keep two products alive."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [product, scales, total], gl.float32, False, 1
    )


@gluon.jit
def _add_products(totals: gl.tuple, products: gl.tuple, scales: gl.tuple, PART: gl.constexpr) -> gl.tuple:
    total = totals[PART]
    for block in gl.static_range(len(products)):
        total = _fma(products[block], scales[block], total)
    return totals[:PART] + (total,) + totals[PART + 1 :]


@gluon.jit
def _block_scales(stage: gl.tensor, lag: gl.tensor, PART: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    scales: gl.tuple = ()
    for block in gl.static_range(S.blocks):
        scale = _read_scales(stage * S.blocks + block, 0, PART, 1, MMA, S)
        if S.formats.x_scales is not None:
            scale *= _read_scales(stage * S.blocks + block, lag, PART, 0, MMA, S)
        scales += (scale,)
    return scales


@gluon.jit
def _multiply_parts(
    memory: gl.shared_memory_descriptor, ticket: Ticket, stage: gl.tensor, phase: gl.tensor, PARTS: gl.constexpr,
    S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The first PARTS. A product is added just before the next one starts, so that ptxas can prepare that meanwhile.

    Scales are read before a product or after all its wgmmas. Between them, a read would hold up the later ones.
    """
    MMA: gl.constexpr = _mma(S.warps, S.right, S.formats.x_bytes)
    steps, lag = ticket.steps, 4 * (ticket.token & 3) if S.scales_lag else 0
    totals = (gl.zeros([S.left, S.right], gl.float32, MMA),) * S.parts
    products, scales = (totals[0],) * S.blocks, (gl.zeros_like(_block_scales(stage, lag, 0, MMA, S)[0]),) * S.blocks
    for _ in range(gl.maximum(steps, 1)):  # a path around the loop makes ptxas serialise the wgmmas
        barriers.await_phase(full(stage, S), phase)
        if S.gathers and PARTS > 0:
            barriers.fence_proxies()
        following, its_phase = barriers.advance(stage, phase, S.stages)
        for part in gl.static_range(PARTS):
            totals = _add_products(totals, products, scales, (part + PARTS - 1) % PARTS)
            if not S.reads_scales_late:
                scales = _block_scales(stage, lag, part, MMA, S)
            started: gl.tuple = ()
            for block in gl.static_range(S.blocks):
                started += (_start_product(memory, stage * S.blocks + block, part, products[block], steps < 0, S),)
            if S.reads_scales_late:
                barriers.await_phase(full(stage, S), phase)  # passes at once, but ptxas moves no read above it
                scales = _block_scales(stage, lag, part, MMA, S)
            products = await_products(0, started) if S.blocks > 1 else (await_products(0, started),)
        barriers.arrive(free(stage, S), True)
        stage, phase = following, its_phase
    return _add_products(totals, products, scales, PARTS - 1) if PARTS else totals, stage, phase


@gluon.jit
def multiply_segment(
    memory: gl.shared_memory_descriptor, ticket: Ticket, stage: gl.tensor, phase: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    """Each part's totals, [left, right], and the next stage and phase."""
    own = ticket.token_end - ticket.token - 64 * turns.own_warpgroup()
    if S.ragged:
        own = gl.where(ticket.tile & 7 == 4, 0, own)  # an idle group
    if not S.skips or own > (S.parts - 1) * S.left:
        totals, stage, phase = _multiply_parts(memory, ticket, stage, phase, S.parts, S)
    elif S.parts > 1 and own > 0:
        totals, stage, phase = _multiply_parts(memory, ticket, stage, phase, 1, S)
    else:
        totals, stage, phase = _multiply_parts(memory, ticket, stage, phase, 0, S)
    return totals, stage, phase
