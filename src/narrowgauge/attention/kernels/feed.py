"""Keeping the ring supplied with a segment's tokens, new ones included."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.overlap import admit_next_kernel
from ...device.ptx import unhoisted
from ...device.views import axis, cell
from ...runtime.compat import barrier
from .addressing import find_pages, is_held, read_relayed, relay_pages, within_page
from .arguments import Batch, Cache, Inputs, Tables
from .reports import report_lost
from .rows import old_tokens, total_length
from .schedule import Segment
from .shards import position_at
from .stages import copy_step, step_tokens
from .tokens import fetch_rotation, load_heads, rotated, row_layout, store_tokens


class Feed(NamedTuple):
    cache: Any
    tables: Any
    batch: Any
    segment: Any
    head: Any
    depth: Any  # how many steps the copies run ahead


@gluon.jit
def step_positions(segment: Segment, step: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return segment.begin + step * S.step + step_tokens(S)


@gluon.jit
def first_pages(tables: Tables, batch: Batch, segment: Segment, S: gl.constexpr) -> gl.tuple:
    pages: gl.tuple = ()
    for stage in gl.static_range(S.stages):
        pages += (find_pages(tables, batch, segment.request, step_positions(segment, segment.first + stage, S), S),)
    return pages


@gluon.jit
def arrived_pages(cache: Cache, pages: gl.tuple) -> gl.tuple:
    """Wait for the pages here. ptxas would have their first use wait for the loads that follow as well."""
    arrived: gl.tuple = ()
    for stage in gl.static_range(len(pages)):
        held = is_held(cache, pages[stage])
        keys, values = gl.where(held, pages[stage][0], -1), gl.where(held, pages[stage][1], -1)
        arrived += ((unhoisted(keys.to(gl.int32)), unhoisted(values.to(gl.int32))),)
    return arrived


@gluon.jit
def report_bad_pages(feed: Feed, pages: gl.tuple, positions: gl.tensor, S: gl.constexpr) -> None:
    report_lost(positions, (positions < feed.segment.request.length) & ~is_held(feed.cache, pages), S)


@gluon.jit
def admit_near_end(feed: Feed, step: gl.tensor, lead: gl.tensor, S: gl.constexpr) -> None:
    if step + lead >= feed.segment.run_end:
        admit_next_kernel(S.overlap)


@gluon.jit
def fill_stage(feed: Feed, pages: gl.tuple, step: gl.tensor, stage: gl.tensor, S: gl.constexpr) -> None:
    cache, tables, _, segment, head, depth = feed
    positions = step_positions(segment, step, S)
    copy_step(cache, pages, positions, head, stage, S)
    report_bad_pages(feed, pages, positions, S)
    if S.relayed:
        relay_pages(tables, segment.request, positions + depth * S.step, stage, S)


@gluon.jit
def later_pages(feed: Feed, step: gl.tensor, arrived_stage: gl.tensor, S: gl.constexpr) -> gl.tuple:
    tables, batch, segment = feed.tables, feed.batch, feed.segment
    if S.relayed:
        return read_relayed(tables, segment.request, step_positions(segment, step, S), arrived_stage, S)
    else:
        return find_pages(tables, batch, segment.request, step_positions(segment, step, S), S)


@gluon.jit
def first_unwritten(segment: Segment, S: gl.constexpr) -> gl.tensor:
    """The segment's first step with tokens that are still to be appended, or its end."""
    if S.appends and not S.prefix:
        step = (old_tokens(segment.request) - segment.begin) // S.step
        return gl.minimum(gl.maximum(step, segment.first), segment.last)
    else:
        return segment.last


@gluon.jit
def append_tokens(feed: Feed, inputs: Inputs, S: gl.constexpr) -> None:
    """A block stores the new tokens that it is about to read, so it need not wait for another to."""
    cache, tables, batch, segment, head, depth = feed
    request = segment.request
    first_new, end = (
        total_length(request) - request.count,
        gl.minimum(segment.begin + segment.last * S.step, request.length),
    )
    for first in range(gl.maximum(segment.begin + segment.first * S.step, old_tokens(request)), end, S.warps):
        positions = first + axis(1, S.warps, row_layout(S.warps, S.padded, S.warps))
        in_sequence = position_at(batch, positions)
        tokens, live = request.first + in_sequence - first_new, positions < end
        pages, within = find_pages(tables, batch, request, positions, S), within_page(positions, S)
        values = load_heads(cell(inputs.v, (tokens, head)), live, S)
        keys = rotated(fetch_rotation(cell(inputs.k, (tokens, head)), live, inputs.angles, tokens, in_sequence, S.keys))
        places = (pages[0], within, head), (pages[1], within, head)
        store_tokens(cache, places, keys, values, live & is_held(cache, pages), S)
    barrier()
    for step in range(first_unwritten(segment, S), gl.minimum(segment.first + depth, segment.last)):
        fill_stage(
            feed, find_pages(tables, batch, request, step_positions(segment, step, S), S), step, step - segment.first, S
        )
        warp_memory.commit()
        warp_memory.wait(0)
