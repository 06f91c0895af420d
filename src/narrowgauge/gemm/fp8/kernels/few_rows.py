"""The few-rows kernel for FP8 weights, which lie in plain rows. Codes widen to 16 bits, so any card can run it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....device import warp_memory
from ....device.arguments import Groups, Target
from ....device.fp8 import copy_scales, load_widened, named_dtype, read_scales
from ....device.gather import source_rows
from ....device.groups import await_groups, find_group, tile_rows
from ....device.overlap import admit_next_kernel, await_previous_kernel
from ....device.ptx import pinned
from ....device.views import axis, cell
from ...few_rows import multiply_tile, stage_address, threads
from .operands import Operand, prefetch_rows, scale_pointers, target_of_group


@gluon.jit
def _twist(row: gl.tensor) -> gl.tensor:
    """Of a row's bytes, so that a warp's loads of codes or of 16-bit values meet no bank twice."""
    return (row & 1) * 64 + (row & 2) * 16


@gluon.jit
def _weight_rows(weight: gl.tuple, index: gl.tensor) -> gl.tuple:
    """For rows of the block's strips: those of the weight, and whether there are any."""
    w, _, first, _ = weight
    half, within = gl.cdiv(w.height, 2), (first + index // 16) * 8 + index % 8
    rows = index // 8 % 2 * half + within
    return rows, (within < half) & (rows < w.height)


@gluon.jit
def _copy_weights(weight: gl.tuple, step: gl.tensor, stage: gl.tensor, F: gl.constexpr, S: gl.constexpr) -> None:
    w, group, _, width = weight
    warp, lane = threads(32, S)
    start, block, byte = stage_address(stage, warp, S), step * S.warps + warp, lane % 8 * 16
    for first in gl.static_range(0, 16 * S.strips, 4):
        rows, real = _weight_rows(weight, first + lane // 8)
        target = pinned(start + lane // 8 * 128 + (byte ^ _twist(lane // 8))) + 128 * first
        column = 128 * block + byte
        warp_memory.copy_part(target, cell(w.codes, (group, rows)) + column, width - column, real)
    for first in gl.static_range(0, 16 * S.strips, 32):
        rows, real = _weight_rows(weight, first + lane)
        slots, pointers = (
            start + S.scales_offset + (first + lane) * F.w_slot,
            scale_pointers(w, group, rows >> w.shift, block),
        )
        copy_scales(slots, pointers, real & (128 * block < width), first + lane < 16 * S.strips)


@gluon.jit
def _input_rows(x: Operand, token: gl.tensor, token_end: gl.tensor, F: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """That a lane copies: for each copy of codes, and then for the scales."""
    lane = threads(32, S)[1]
    rows: gl.tuple = ()
    for first in gl.static_range(0, S.tokens, 4 // F.x_bytes):
        rows += (source_rows(x.gather, token + first + lane // (8 * F.x_bytes), token_end),)
    return rows + (source_rows(x.gather, token + lane, token_end),)


@gluon.jit
def _copy_inputs(inputs: gl.tuple, step: gl.tensor, stage: gl.tensor, F: gl.constexpr, S: gl.constexpr) -> None:
    """Scales follow the codes, which take half the room of 16-bit values."""
    BYTES: gl.constexpr = 128 * F.x_bytes
    x, group, token, token_end, width, rows = inputs
    warp, lane = threads(32, S)
    start, block = stage_address(stage, warp, S) + S.x_offset, step * S.warps + warp
    for first in gl.static_range(0, S.tokens, 512 // BYTES):
        row, byte = first + lane * 16 // BYTES, lane * 16 % BYTES
        column, source = BYTES * block + byte, cell(x.codes, (group, rows[first * BYTES // 512]))
        target = start + row * BYTES + (byte ^ _twist(row))
        warp_memory.copy_part(target, source + column, F.x_bytes * width - column, token + row < token_end)
    if len(x.scales):
        slots, pointers = (
            start + 128 * S.tokens + lane * F.x_slot,
            scale_pointers(x, group, rows[len(rows) - 1] >> x.shift, block),
        )
        copy_scales(slots, pointers, 128 * block < width, token + lane < token_end)


@gluon.jit
def _addresses(start: gl.tensor, rows: gl.tensor, columns: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """What differs between a lane's registers stays a constant."""
    near = pinned(start + (rows & 7) * (128 * SIZE) + ((columns & 24) * SIZE ^ _twist(rows)))
    far = (columns & ~24) * SIZE
    return (near ^ far & 127) + ((far & -128) + (rows & -8) * (128 * SIZE))


@gluon.jit
def _multiply(
    sums: gl.tuple, inputs: gl.tuple, weight: gl.tuple, stage: gl.tensor, F: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    MMA: gl.constexpr = sums[0].type.layout
    A: gl.constexpr = gl.DotOperandLayout(0, MMA, 8)
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    TOKENS: gl.constexpr = sums[0].shape[2]
    start = stage_address(stage, axis(0, S.warps, B), S) + S.x_offset
    addresses = _addresses(start, axis(2, TOKENS, B) % S.tokens, axis(1, 128, B), F.x_bytes)
    slots = stage_address(stage, axis(0, S.warps, MMA), S)
    if F.x_scales is None:
        b, x_scales = warp_memory.load(addresses, named_dtype(F.x), 8), 1.0
    else:
        b = load_widened(addresses, F.x, F.wide, 8, F.native)
        x_slots = slots + S.x_offset + 128 * S.tokens + axis(2, TOKENS, MMA) % S.tokens * F.x_slot
        x_scales = read_scales(x_slots, F.x_scales, 1)
    updated: gl.tuple = ()
    for strip in gl.static_range(S.strips):
        addresses = _addresses(stage_address(stage, axis(0, S.warps, A), S), axis(1, 16, A), axis(2, 128, A), 1)
        a = load_widened(addresses + strip * S.word_bytes, F.w, F.wide, 8, F.native)
        scales = read_scales(slots + S.scales_offset + (16 * strip + axis(1, 16, MMA)) * F.w_slot, F.w_scales, 1)
        updated += (sums[strip] + mma_v2(a, b, gl.zeros_like(sums[strip])) * (scales * x_scales),)
    return updated


@gluon.jit
def few_rows_fp8(
    x: Operand, w: Operand, groups: Groups, width: gl.tensor, settled: gl.tensor,
    admit_step: gl.tensor, target: Target, group_stride: gl.tensor, norm: gl.tuple, F: gl.constexpr,
    FINISH: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """A `settled` weight may be read early. Of any other, what first fills the ring is prefetched."""
    admit_next_kernel(S.overlap and S.early)
    await_groups(groups, S.overlap)
    weight_tiles = gl.cdiv(w.height, 16 * S.strips)
    token_tile, first = gl.program_id(0) // weight_tiles, gl.program_id(0) % weight_tiles * S.strips
    found = find_group(groups, token_tile, S.tokens, F.packed)
    if found.rows > 0:
        token, token_end = tile_rows(found, token_tile, S.tokens)
        group = found.number
        inputs = x, group, token, token_end, width, _input_rows(x, token, token_end, F, S)
        weight = w, group, first, width
        if S.overlap and settled == 0:
            warp, lane = threads(32, S)
            rows, real = _weight_rows(weight, lane * S.warps + warp)
            real &= lane * S.warps + warp < 16 * S.strips
            prefetch_rows(w, group, rows, real, 0, gl.minimum(S.stages * S.warps * S.run, width))
            await_previous_kernel(True)
        multiply_tile(
            inputs, weight, width, (token, token_end, first), admit_step,
            target_of_group(target, group, group_stride), _copy_inputs, _copy_weights, _multiply, 1.0, F, FINISH, S,
            norm, _twist,
        )  # fmt: skip
    elif gl.program_id(0) == 0:  # or a launch without rows could end before the previous one
        await_previous_kernel(S.overlap)
