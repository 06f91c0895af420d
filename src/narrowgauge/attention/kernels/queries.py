"""A tile of queries: which they are, and their way into MMA operands.

A unit's queries are numbered by token and then by head, so that those which share a KV head are neighbours.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.ptx import pinned, shared_base
from ...device.views import axis, cell, squeezed
from .arguments import Batch, Inputs
from .halves import fitted
from .rows import Request, read_request, total_length
from .schedule import Segment
from .stages import swizzled
from .tokens import fetch_rotation, largest_bits, load_heads, rotated, row_layout


@gluon.jit
def identify(segment: Segment, row: gl.tensor, kv_head: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """For rows of the tile: the query's token and head in q, and whether there is one."""
    query = segment.tile * S.rows + row
    within = (query.to(gl.uint32) // S.group).to(gl.int32)
    live = (within < segment.request.count) & (row < S.rows) & (segment.first < segment.last)
    return segment.request.first + within, kv_head * S.group + query - within * S.group, live


@gluon.jit
def owner(batch: Batch, segment: Segment, token: gl.tensor, S: gl.constexpr) -> Request:
    if not S.prefix:
        return segment.request
    elif not len(batch.q_offsets):
        return read_request(batch, token // batch.most_new, S)
    else:
        row = token * 0 + segment.request.row
        for sharer in range(1, batch.sharers):
            row += (read_request(batch, segment.request.row + sharer, S).first <= token).to(gl.int32)
        return read_request(batch, row, S)


@gluon.jit
def position_of(request: Request, token: gl.tensor) -> gl.tensor:
    return total_length(request) - request.count + token - request.first


@gluon.jit
def _row_start(row: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.queries_offset + row * S.query_bytes


@gluon.jit
def fetch_queries(
    inputs: Inputs, batch: Batch, segment: Segment, kv_head: gl.tensor, first: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    """Start to load as many rows as registers hold."""
    row = first + axis(1, S.fetched_rows, row_layout(S.fetched_rows, S.padded, S.warps))
    token, head, live = identify(segment, row, kv_head, S)
    position = position_of(owner(batch, segment, token, S), token) if len(inputs.angles) else token
    starts = cell(inputs.q, (token, head))
    if S.tail:
        return fetch_rotation(starts + S.dim, live, inputs.angles, token, position, S.keys), load_heads(starts, live, S)
    else:
        return (fetch_rotation(starts, live, inputs.angles, token, position, S),)


@gluon.jit
def _factor_address(row: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.factors_offset + row * S.factors_stride


@gluon.jit
def _put_rows(values: gl.tensor, row: gl.tensor, S: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = values.type.layout
    channel = axis(2, S.padded, LAYOUT)
    if S.wgmma:
        near = swizzled(shared_base() + S.queries_offset, row, channel % 64 // 8, S) + channel % 8 * 2
        addresses = pinned(near) + channel // 64 * (128 * S.tokens)
    else:
        addresses = _row_start(row, S) + 2 * channel
    warp_memory.store(addresses, values, True, LAYOUT.size_per_thread[2])


@gluon.jit
def _stage_rows(fetched: gl.tuple, scale: gl.tensor, first: gl.tensor, S: gl.constexpr) -> None:
    values, latents = rotated(fetched[0]), fetched[1] if S.tail else ()
    LAYOUT: gl.constexpr = values.type.layout
    row, factor = (
        first + axis(1, S.fetched_rows, LAYOUT),
        gl.full([1, S.fetched_rows, 1], 1.0, gl.float32, LAYOUT) * scale,
    )
    if S.itemsize == 1 and values.dtype == gl.bfloat16:
        largest = largest_bits(values)
        if S.tail:
            largest = gl.maximum(largest, largest_bits(latents))
            latents = fitted(latents, largest)[0]
        values, restoring = fitted(values, largest)
        factor *= restoring
    if not S.wgmma or S.widens:
        warp_memory.store(squeezed(_factor_address(row, S)), squeezed(factor), True, 1)
    _put_rows(values, row, S.keys)
    if S.tail:
        _put_rows(latents, row, S)


@gluon.jit
def stage_queries(
    fetched: gl.tuple, inputs: Inputs, batch: Batch, segment: Segment, kv_head: gl.tensor, S: gl.constexpr
) -> None:
    """Rotate the tile into shared memory: laid out as keys are for wgmma, or else in padded rows."""
    _stage_rows(fetched, inputs.scale, 0, S)
    if S.fetched_rows < S.held_rows:
        for first in range(S.fetched_rows, S.held_rows, S.fetched_rows):
            _stage_rows(fetch_queries(inputs, batch, segment, kv_head, first, S), inputs.scale, first, S)


@gluon.jit
def warp_rows(LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """[warp, 1, query]: the rows of the tile."""
    return axis(0, S.warps, LAYOUT) % S.team_warps * S.columns + axis(2, S.columns, LAYOUT)


@gluon.jit
def read_queries(DTYPE: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """[warp, channel, query]. Rows past the held ones repeat those."""
    B: gl.constexpr = gl.DotOperandLayout(1, MMA, 4 // S.itemsize)
    channel, lanes = axis(1, S.padded, B), 12 // S.itemsize
    addresses = pinned(_row_start(warp_rows(B, S) % S.held_rows, S) + 2 * (channel & lanes)) + 2 * (channel & ~lanes)
    return warp_memory.load(addresses, DTYPE, 2)


@gluon.jit
def read_factors(LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return warp_memory.load(_factor_address(warp_rows(LAYOUT, S) % S.held_rows, S), gl.float32, 1)
