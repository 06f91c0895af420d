"""The attention kernel: a block walks its run, a segment at a time.

A short call is all latency, so a block *speculates*. It finds its first segment and pages while the previous kernel is
still at work, and prefetches those into L2. After the wait it starts copying at once, while it reads the lengths and
pages again. It writes nothing until they have proved the same, and starts over if they have not.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.ptx import declare_shared_memory, unhoisted
from ...device.schedule import block_rank
from ...device.views import axis, cell
from ...runtime.compat import barrier
from . import warp_products, warpgroup_products
from .addressing import find_pages, is_held, read_relayed, relay_pages, within_page
from .arguments import Batch, Cache, Grid, Inputs, Results, Tables
from .finish import finish_segment, merge_teams
from .queries import fetch_queries, read_factors, read_queries, stage_queries
from .reports import forget_lost, report_lost, report_stale, was_stale
from .rows import differ
from .schedule import Segment, count_units, find_run, next_segment, no_run, read_chunk, read_unit, readable_prefix
from .sight import is_spoilt, read_sight
from .softmax import absorb_step, empty_state
from .stages import await_ring, await_stage, copy_step, meet_team, prefetch_step, step_tokens
from .tokens import fetch_rotation, load_heads, rotated, row_layout, store_tokens


@gluon.jit
def _positions(segment: Segment, step: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return segment.begin + step * S.step + step_tokens(S)


@gluon.jit
def _first_pages(tables: Tables, batch: Batch, segment: Segment, S: gl.constexpr) -> gl.tuple:
    pages: gl.tuple = ()
    for stage in gl.static_range(S.stages):
        pages += (find_pages(tables, batch, segment.request, _positions(segment, segment.first + stage, S), S),)
    return pages


@gluon.jit
def _arrived(cache: Cache, pages: gl.tuple) -> gl.tuple:
    """Wait for the pages here. ptxas would have their first use wait for the loads that follow as well."""
    arrived: gl.tuple = ()
    for stage in gl.static_range(len(pages)):
        held = is_held(cache, pages[stage])
        keys, values = gl.where(held, pages[stage][0], -1), gl.where(held, pages[stage][1], -1)
        arrived += ((unhoisted(keys.to(gl.int32)), unhoisted(values.to(gl.int32))),)
    return arrived


@gluon.jit
def _fill(context: gl.tuple, pages: gl.tuple, step: gl.tensor, stage: gl.tensor, S: gl.constexpr) -> None:
    cache, tables, _, segment, head, depth = context
    positions = _positions(segment, step, S)
    copy_step(cache, pages, positions, head, stage, S)
    report_lost(positions, (positions < segment.request.length) & ~is_held(cache, pages), S)
    if S.relayed:
        relay_pages(tables, segment.request, positions + depth * S.step, stage, S)


@gluon.jit
def _later_pages(context: gl.tuple, step: gl.tensor, arrived_stage: gl.tensor, S: gl.constexpr) -> gl.tuple:
    _, tables, batch, segment, _, _ = context
    if S.relayed:
        return read_relayed(tables, segment.request, _positions(segment, step, S), arrived_stage, S)
    else:
        return find_pages(tables, batch, segment.request, _positions(segment, step, S), S)


@gluon.jit
def _first_unwritten(segment: Segment, S: gl.constexpr) -> gl.tensor:
    """The segment's first step with tokens that are still to be appended, or its end."""
    if S.appends and not S.prefix:
        step = (segment.request.length - segment.request.count - segment.begin) // S.step
        return gl.minimum(gl.maximum(step, segment.first), segment.last)
    else:
        return segment.last


@gluon.jit
def _append(context: gl.tuple, inputs: Inputs, S: gl.constexpr) -> None:
    """A block stores the new tokens that it is about to read, so it need not wait for another to."""
    cache, tables, batch, segment, head, depth = context
    request = segment.request
    first_new, end = request.length - request.count, gl.minimum(segment.begin + segment.last * S.step, request.length)
    for first in range(gl.maximum(segment.begin + segment.first * S.step, first_new), end, S.warps):
        positions = first + axis(1, S.warps, row_layout(S.warps, S.padded, S.warps))
        tokens, live = request.first + positions - first_new, positions < end
        pages, within = find_pages(tables, batch, request, positions, S), within_page(positions, S)
        values = load_heads(cell(inputs.v, (tokens, head)), live, S)
        keys = rotated(fetch_rotation(cell(inputs.k, (tokens, head)), live, inputs.angles, tokens, positions, S))
        places = (pages[0], within, head), (pages[1], within, head)
        store_tokens(cache, places, keys, values, live & is_held(cache, pages), S)
    barrier()
    for step in range(_first_unwritten(segment, S), gl.minimum(segment.first + depth, segment.last)):
        _fill(
            context, find_pages(tables, batch, request, _positions(segment, step, S), S), step, step - segment.first, S
        )
        warp_memory.commit()
        warp_memory.wait(0)


@gluon.jit
def _head_scale(scales: gl.tuple, head: gl.tensor) -> gl.tensor:
    return gl.load(cell(scales, (head,))) if len(scales) and len(scales.strides) == 1 else gl.to_tensor(1.0)


@gluon.jit
def _attend_segment(context: gl.tuple, inputs: Inputs, factors: gl.tuple, lead: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Once the ring is filling and the queries are staged."""
    cache, _, batch, segment, _, depth = context
    CACHE: gl.constexpr = cache.k.start.dtype.element_ty
    DTYPE: gl.constexpr = gl.float16 if S.itemsize == 1 else CACHE
    if S.wgmma:
        MMA: gl.constexpr = warpgroup_products.state_layout(S.warps)
        query_factors = inputs.scale * factors[0]
    else:
        MMA: gl.constexpr = warp_products.state_layout(S.warps)  # type: ignore[no-redef]
        queries, query_factors = read_queries(DTYPE, MMA, S), read_factors(MMA, S) * factors[0]
    sight = read_sight(batch, segment, MMA, S)
    if len(inputs.k):  # noqa: SIM102
        if _first_unwritten(segment, S) < segment.last:
            _append(context, inputs, S)
    state, stage = empty_state(MMA, S), 0
    for step in range(segment.first, segment.last):
        if step + lead >= segment.run_end:
            admit_next_kernel(S.overlap)
        start = segment.begin + step * S.step
        if S.wgmma:  # the other stage is refilled while the tensor cores score this one
            await_ring()
            pages = _later_pages(context, step + 1, stage, S)
            scores = warpgroup_products.start_scores(stage, DTYPE, S)
            if step + 1 < segment.last:
                _fill(context, pages, step + 1, 1 - stage, S)
            logits = warpgroup_products.await_product(scores, S) * query_factors
            state = absorb_step(state, logits, inputs, batch, sight, start, stage, CACHE, S)
            stage = 1 - stage
        else:
            await_stage(depth, S)
            pages = _later_pages(context, step + depth, stage, S)
            logits = warp_products.score(queries, stage, CACHE, S) * query_factors
            state = absorb_step(state, logits, inputs, batch, sight, start, stage, CACHE, S)
            if step + depth < segment.last:
                meet_team(S)
                _fill(context, pages, step + depth, stage, S)
            stage = gl.where(stage == depth - 1, 0, stage + 1)
        warp_memory.commit()
    warp_memory.wait(0)
    barrier()
    return merge_teams(state, factors[1], is_spoilt(segment, sight, S), S)


@gluon.jit
def attend(
    cache: Cache, tables: Tables, batch: Batch, inputs: Inputs, results: Results, grid: Grid, scratch: gl.tuple,
    S: gl.constexpr,
) -> None:  # fmt: skip
    declare_shared_memory()
    report_stale(0, True, S)
    await_previous_kernel(S.overlap and not S.speculates and not S.follows)
    head, run, planned, turn = block_rank() % grid.heads, no_run(), False, 0
    while ~planned | ((run.at < run.stop) & (run.unit < count_units(batch, S))):
        turn += 1
        chunk = read_chunk(batch, 0, S)
        if ~planned:
            run = find_run(batch, grid, chunk, S)
        row = read_unit(batch, run.unit, S)
        segment, rest = next_segment(batch, grid, run, row, S)
        pages = _arrived(cache, _first_pages(tables, batch, segment, S))
        context = (cache, tables, batch, segment, head, grid.depth)
        forget_lost(S)
        barrier()
        if S.speculates:
            if S.aligned and ~planned & (segment.first < segment.last):
                prefetch_step(cache, pages[0], _positions(segment, segment.first, S), head, S)
            if run.size <= grid.early:
                admit_next_kernel(True)
            await_previous_kernel(True)
            chunk_now, row_now = read_chunk(batch, 0, S), read_unit(batch, run.unit, S)
            pages_now = _first_pages(tables, batch, segment, S)
        fetched = fetch_queries(inputs, batch, segment, head, 0, S)
        factors = _head_scale(cache.k_scale, head), _head_scale(cache.v_scale, head)
        for stage in gl.static_range(S.stages):
            if stage < gl.minimum(_first_unwritten(segment, S) - segment.first, grid.depth):
                _fill(context, pages[stage], segment.first + stage, stage, S)
            if stage < S.stages - 1 or stage < grid.depth:
                warp_memory.commit()
        if segment.first + grid.lead >= segment.run_end:
            admit_next_kernel(S.overlap)

        if S.speculates:
            report_stale(turn, differ(chunk, chunk_now), S)
            stale, pages_now = differ(row, row_now), _arrived(cache, pages_now)
            if S.prefix:
                stale |= readable_prefix(batch, row.index, segment.end, S) != segment.request.length
            for stage in gl.static_range(S.stages):
                stale |= (pages[stage][0] != pages_now[stage][0]) | (pages[stage][1] != pages_now[stage][1])
            report_stale(turn, stale, S)
        stage_queries(fetched, inputs, batch, segment, head, S)
        barrier()
        planned = ~was_stale(turn, S)
        if planned & (segment.first < segment.last):
            total = _attend_segment(context, inputs, factors, grid.lead, S)
            finish_segment(total, results, batch, segment, head, grid, scratch, S)
        warp_memory.wait(0)
        run = rest
