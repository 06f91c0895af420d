"""What the batch's small tensors say about a row: as they were read, and then bounded and checked."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.arguments import View
from ...device.views import below, cell
from .arguments import Batch
from .shards import held


class Row(NamedTuple):
    index: Any
    length: Any
    shared: Any  # the rest are tuples, which are empty if the call does without
    q_offsets: Any
    page_offsets: Any


class Request(NamedTuple):
    row: Any
    first: Any  # of its tokens in q
    count: Any
    length: Any  # 0 unless it is sound
    sound: Any
    page_offsets: Any
    whole: Any  # in a shard, which has only `length` tokens: the sequence's length, and how many of those are old


@gluon.jit
def total_length(request: Request) -> gl.tensor:
    return request.whole[0] if len(request.whole) else request.length


@gluon.jit
def old_tokens(request: Request) -> gl.tensor:
    """In the cache, before the new ones."""
    return request.whole[1] if len(request.whole) else request.length - request.count


@gluon.jit
def read_offsets(offsets: View, rows: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tuple:
    if len(offsets):
        return (
            gl.load(cell(offsets, (first,)), below(first, rows + 1), 0),
            gl.load(cell(offsets, (end,)), below(end, rows + 1), 0),
        )
    else:
        return ()


@gluon.jit
def read_row(batch: Batch, index: gl.tensor, span: gl.tensor) -> Row:
    """With the queries of `span` rows. No read depends on another, and nothing here waits for one."""
    real = below(index, batch.rows)
    shared: gl.tuple = ()
    if len(batch.shared_lengths):
        shared += (gl.load(cell(batch.shared_lengths, (index // batch.sharers,)), real, 0),)
    return Row(
        index,
        gl.load(cell(batch.lengths, (index,)), real, 0),
        shared,
        read_offsets(batch.q_offsets, batch.rows, index, index + span),
        read_offsets(batch.page_offsets, batch.rows, index, index + 1),
    )


@gluon.jit
def differ(row: Row, other: Row) -> gl.tensor:
    result = row.length != other.length
    for field in gl.static_range(2, len(row)):
        for index in gl.static_range(len(row[field])):
            result |= row[field][index] != other[field][index]
    return result


@gluon.jit
def _first_token(batch: Batch, row: Row, index: gl.tensor, EDGE: gl.constexpr) -> gl.tensor:
    if len(batch.q_offsets):
        given = gl.minimum(gl.maximum(row.q_offsets[EDGE], 0), batch.tokens).to(gl.int32)
        return gl.where(index > batch.rows, batch.tokens, given)
    else:
        return gl.minimum(index, batch.rows) * batch.most_new


@gluon.jit
def as_group(batch: Batch, row: Row, span: gl.tensor) -> Request:
    """The rows that share a prefix, as if they were one request of that length."""
    first = _first_token(batch, row, row.index, 0)
    count = gl.maximum(_first_token(batch, row, row.index + span, 1) - first, 0)
    sound = below(row.shared[0], batch.capacity + 1)
    return Request(row.index, first, count, gl.where(sound, row.shared[0], 0).to(gl.int32), sound, row.page_offsets, ())


@gluon.jit
def as_request(batch: Batch, row: Row, S: gl.constexpr) -> Request:
    first = _first_token(batch, row, row.index, 0)
    count = gl.maximum(_first_token(batch, row, row.index + 1, 1) - first, 0)
    length = held(batch, row.length)
    sound = below(length, batch.capacity + 1)
    if len(batch.shard):
        sound &= below(row.length, (1 << 30) + 1)
    if len(row.shared):
        sound &= below(row.shared[0], batch.capacity + 1)
    if len(row.q_offsets) and len(batch.mask):
        sound &= count <= batch.most_new
    if len(row.page_offsets):
        sound &= length <= gl.maximum(row.page_offsets[1].to(gl.int64) - row.page_offsets[0], 0) * S.page_size
    sound |= ~below(row.index, batch.rows)
    whole: gl.tuple = ()
    if len(batch.shard):
        total = gl.where(sound, row.length, 0).to(gl.int32)
        whole += (total, held(batch, total - count))
    return Request(row.index, first, count, gl.where(sound, length, 0).to(gl.int32), sound, row.page_offsets, whole)


@gluon.jit
def read_request(batch: Batch, index: gl.tensor, S: gl.constexpr) -> Request:
    return as_request(batch, read_row(batch, index, 1), S)


@gluon.jit
def read_sharers(batch: Batch, leader: gl.tensor, first: gl.tensor, S: gl.constexpr) -> Request:
    """32 rows of a group in each warp, with its last one repeated."""
    sharer = first + gl.arange(0, 32, gl.BlockedLayout([1], [32], [S.warps], [0]))
    return read_request(batch, leader + gl.minimum(sharer, batch.sharers - 1), S)


@gluon.jit
def window_start(batch: Batch, position: gl.tensor) -> gl.tensor:
    """The first place in the cache that a query at this position sees."""
    return held(batch, gl.maximum(position + 1 - batch.window[0], 0)) if len(batch.window) else position * 0
