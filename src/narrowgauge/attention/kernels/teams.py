"""Merging a block's teams, in a fixed order. Each leaves a part over the ring, once every warp is done with that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.merge import absorb, as_part, cleared, empty_total
from ...device.ptx import pinned, shared_base
from ...device.views import axis, squeezed
from .queries import warp_rows
from .tokens import row_layout
from .warp_products import value_channels


@gluon.jit
def _split_channels(LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Into what differs between lanes, and the constant for each register."""
    channel, lanes = axis(2, S.padded, LAYOUT), LAYOUT.size_per_thread[2] * (LAYOUT.threads_per_warp[2] - 1)
    return channel & lanes, channel & ~lanes


@gluon.jit
def read_parts(start: gl.tensor, PARTS: gl.constexpr, APART: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """In shared memory a row's log follows its values."""
    LAYOUT: gl.constexpr = row_layout(S.merged_rows, S.padded, S.warps)
    rows, parts = start + axis(1, S.merged_rows, LAYOUT) * S.part_bytes, axis(0, PARTS, LAYOUT) * (APART * S.part_bytes)
    lane, register = _split_channels(LAYOUT, S)
    values = warp_memory.load(pinned(rows + 4 * lane) + (parts + 4 * register), gl.float32, LAYOUT.size_per_thread[2])
    return values, warp_memory.load(squeezed(pinned(rows) + (parts + 4 * S.padded)), gl.float32, 1)[:, :, None]


@gluon.jit
def publish_states(state: gl.tuple, factor: gl.tensor, spoilt: gl.tensor, S: gl.constexpr) -> None:
    """Queries that are `spoilt` become NaN."""
    MMA: gl.constexpr = state[2].type.layout
    values, logs = as_part((state[0], gl.sum(state[1], 1)[:, None, :], state[2]), factor)
    row = axis(0, S.warps, MMA) // S.team_warps * S.part_rows + warp_rows(MMA, S)
    starts, index = shared_base() + row * S.part_bytes, axis(1, S.padded, MMA)
    addresses = pinned(starts + 4 * value_channels(index & 7, S)) + 4 * value_channels(index & -8, S)
    warp_memory.store(addresses, values, True, 1)
    warp_memory.store(starts + 4 * S.padded, gl.where(spoilt, float("nan"), logs), True, 1)


@gluon.jit
def merge_teams(first_row: gl.tensor, S: gl.constexpr) -> gl.tuple:
    values, logs = read_parts(shared_base() + first_row * S.part_bytes, S.teams, S.part_rows, S)
    total = empty_total(S.merged_rows, S.padded, row_layout(S.merged_rows, S.padded, S.warps))
    return absorb(total, cleared(values, logs), logs)
