"""Which cached tokens each query sees: causality or a mask, and the window."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device.views import axis, below, cell, moved
from .arguments import Batch
from .queries import identify, owner, position_of, warp_rows
from .reports import lost_between
from .rows import Request, old_tokens, read_sharers, total_length, window_start
from .schedule import Segment
from .shards import held, position_at
from .stages import token_offsets


class Sight(NamedTuple):
    """The first four are [warp, 1, query]."""

    begin: Any
    count: Any  # of the positions from there that the query may see
    first_new: Any
    mask: Any  # the query's row of it, in a tuple
    clear: Any  # the start and end of the positions that all queries see


@gluon.jit
def _clear_of(batch: Batch, request: Request) -> gl.tuple:
    return window_start(batch, total_length(request) - 1), old_tokens(request)


@gluon.jit
def _clear_span(batch: Batch, segment: Segment, S: gl.constexpr) -> gl.tuple:
    if S.prefix:
        start, end = segment.begin, segment.request.length
        for first in range(0, batch.sharers, 32):
            starts, ends = _clear_of(batch, read_sharers(batch, segment.request.row, first, S))
            start, end = gl.maximum(start, gl.max(starts)), gl.minimum(end, gl.min(ends))
        return start, end
    else:
        return _clear_of(batch, segment.request)


@gluon.jit
def read_sight(batch: Batch, segment: Segment, LAYOUT: gl.constexpr, S: gl.constexpr) -> Sight:
    token, _, live = identify(segment, warp_rows(LAYOUT, S), 0, S)
    request = owner(batch, segment, token, S)
    position, first_new = position_of(request, token), total_length(request) - request.count
    begin = gl.maximum(window_start(batch, position), segment.begin)
    end = request.length if len(batch.mask) else held(batch, position + 1)
    if S.prefix:
        end = gl.minimum(first_new if S.appends else end, segment.end)
        live &= below(token - request.first, request.count)  # which offsets that do not rise can break
    count = gl.where(live & (position >= 0), gl.maximum(end - begin, 0), 0)
    mask: gl.tuple = ()
    if len(batch.mask):
        mask += (cell(batch.mask, (token,) if len(batch.mask.strides) == 2 else (request.row, token - request.first)),)
    return Sight(begin, count, first_new, mask, _clear_span(batch, segment, S))


@gluon.jit
def hide(logits: gl.tensor, batch: Batch, sight: Sight, start: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """-inf for the tokens of the step from `start` that a query does not see."""
    LAYOUT: gl.constexpr = logits.type.layout
    if (start < sight.clear[0]) | (start + S.step > sight.clear[1]):
        positions = token_offsets(start + axis(0, S.warps, LAYOUT) // S.team_warps * S.tokens, 0, 1, LAYOUT, S)
        seen = below(positions - sight.begin, sight.count)
        if len(batch.mask):
            drafts = position_at(batch, positions) - sight.first_new
            word_stride = batch.mask.strides[len(batch.mask.strides) - 1]
            words = gl.load(moved(sight.mask[0], drafts // S.mask_bits, word_stride), seen & (drafts >= 0), -1)
            seen &= (words if S.mask_bits == 1 else words.to(gl.int32) >> (drafts & (S.mask_bits - 1)) & 1) != 0
        logits = gl.where(seen, logits, -float("inf"))
    return logits


@gluon.jit
def is_spoilt(segment: Segment, sight: Sight, S: gl.constexpr) -> gl.tensor:
    """Whether a query must come out NaN. In a row's own tokens a bad page spoils all its queries."""
    end = sight.begin + sight.count
    if S.prefix:
        lost = lost_between(sight.begin, end, S) | (end > segment.request.length)
    else:
        lost = lost_between(0, segment.end, S)
    return (lost & (sight.count > 0)) | ~segment.request.sound
