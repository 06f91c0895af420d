"""A tile of queries: which they are, their way into MMA operands, and which cached tokens each of them sees.

A unit's queries are numbered by token and then by head, so that those which share a KV head are neighbours.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.ptx import pinned, shared_base
from ...device.views import axis, below, cell
from .arguments import Batch, Inputs
from .schedule import Request, Unit, first_token, read_request, window_start
from .tokens import largest_bits, load_rotated, row_layout


@gluon.jit
def identify(unit: Unit, query: gl.tensor, kv_head: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Each query's token and head in q, and whether there is one."""
    within = (query.to(gl.uint32) // S.group).to(gl.int32)
    return unit.request.first + within, kv_head * S.group + query - within * S.group, within < unit.request.count


@gluon.jit
def _owner(batch: Batch, unit: Unit, token: gl.tensor, S: gl.constexpr) -> Request:
    if not S.prefix:
        return unit.request
    elif not len(batch.q_offsets):
        return read_request(batch, token // batch.most_new)
    else:
        row = token * 0 + unit.request.row
        for sharer in range(1, batch.sharers):
            row += (first_token(batch, unit.request.row + sharer) <= token).to(gl.int32)
        return read_request(batch, row)


@gluon.jit
def _position(request: Request, token: gl.tensor) -> gl.tensor:
    return request.length - request.count + token - request.first


@gluon.jit
def _row_start(row: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.queries_offset + row * S.query_bytes


@gluon.jit
def stage_queries(
    inputs: Inputs, batch: Batch, unit: Unit, tile: gl.tensor, kv_head: gl.tensor, S: gl.constexpr
) -> None:
    """Rotate the tile into shared memory, with a factor for each query's logits after its channels."""
    ROWS: gl.constexpr = min(S.held_rows, S.warps * (512 if len(inputs.angles) else 2048) // S.padded)
    LAYOUT: gl.constexpr = row_layout(ROWS, S.padded, S.warps)
    for first in range(0, S.held_rows, ROWS):
        row = first + axis(1, ROWS, LAYOUT)
        token, head, live = identify(unit, tile * S.rows + row, kv_head, S)
        position = _position(_owner(batch, unit, token, S), token) if len(inputs.angles) else token
        values = load_rotated(cell(inputs.q, (token, head)), live, inputs.angles, token, position, S)
        factor = gl.full([1, ROWS, 1], 1.0, gl.float32, LAYOUT) * inputs.scale
        if S.itemsize == 1 and values.dtype == gl.bfloat16:
            # Bytes widen cheaply only to fp16. A power of two moves each query's largest value to the top of its range.
            exponent = gl.maximum(largest_bits(values) >> 23, 27)
            factor *= gl.where(exponent < 255, ((exponent - 13) << 23).to(gl.float32, bitcast=True), float("nan"))
            values = (values.to(gl.float32) * ((267 - exponent) << 23).to(gl.float32, bitcast=True)).to(gl.float16)
        channel = axis(2, S.padded, LAYOUT)
        warp_memory.store(_row_start(row, S) + 2 * channel, values, True, LAYOUT.size_per_thread[2])
        warp_memory.store(_row_start(row, S) + 2 * S.padded, factor, True, 1)


@gluon.jit
def warp_rows(LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """[warp, 1, query]: the rows of the tile."""
    return axis(0, S.warps, LAYOUT) % S.team_warps * S.columns + axis(2, S.columns, LAYOUT)


@gluon.jit
def read_queries(DTYPE: gl.constexpr, B: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """[warp, channel, query], and the factors. Rows past the held ones repeat those."""
    channel, lanes = axis(1, S.padded, B), 3 * B.k_width
    addresses = pinned(_row_start(warp_rows(B, S) % S.held_rows, S) + 2 * (channel & lanes)) + 2 * (channel & ~lanes)
    factors = _row_start(warp_rows(MMA, S) % S.held_rows, S) + 2 * S.padded
    return warp_memory.load(addresses, DTYPE, 2), warp_memory.load(factors, gl.float32, 1)


@gluon.jit
def read_sight(batch: Batch, unit: Unit, tile: gl.tensor, MMA: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """For each query the first position that it may see and how many; then its row's first new one, and its mask."""
    token, _, live = identify(unit, tile * S.rows + warp_rows(MMA, S), 0, S)
    request = _owner(batch, unit, token, S)
    position, first_new = _position(request, token), request.length - request.count
    begin = gl.maximum(window_start(batch, position), unit.begin)
    end = request.length if len(batch.mask) else position + 1
    if S.prefix:
        end = gl.minimum(first_new if S.appends else end, unit.request.length)
        live &= below(token - request.first, request.count)  # which offsets that do not rise can break
    sight = begin, gl.where(live & (position >= 0), gl.maximum(end - begin, 0), 0), first_new
    if not len(batch.mask):
        return sight
    elif len(batch.mask.strides) == 2:
        return sight + (cell(batch.mask, (token,)),)
    else:
        return sight + (cell(batch.mask, (request.row, token - request.first)),)


@gluon.jit
def hide(logits: gl.tensor, batch: Batch, sight: gl.tuple, start: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """-inf for the tokens of the step from `start` that a query does not see."""
    MMA: gl.constexpr = logits.type.layout
    positions = start + axis(0, S.warps, MMA) // S.team_warps * S.tokens + axis(1, S.tokens, MMA)
    seen = below(positions - sight[0], sight[1])
    logits = gl.where(seen, logits, -float("inf"))
    if len(batch.mask):  # noqa: SIM102
        if S.prefix or start + S.step > sight[2]:
            drafts = positions - sight[2]
            words = sight[3] + (drafts // S.mask_bits).to(gl.int64) * batch.mask.strides[len(batch.mask.strides) - 1]
            allowed = gl.load(words, seen & (drafts >= 0), -1).to(gl.int32)
            allowed = allowed if S.mask_bits == 1 else allowed >> (drafts & (S.mask_bits - 1)) & 1
            logits = gl.where(allowed != 0, logits, -float("inf"))
    return logits
