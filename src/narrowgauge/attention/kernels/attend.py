"""The attention kernel: a block walks its run, a segment at a time.

A short call is all latency, so a block *speculates*. It finds its first segment and pages while the previous kernel is
still at work, and prefetches those into L2. After the wait it starts copying at once, while it reads the lengths and
pages again. It writes nothing until they have proved the same, and starts over if they have not.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.ptx import declare_shared_memory
from ...device.schedule import block_rank
from ...device.views import cell
from ...runtime.compat import barrier
from .arguments import Batch, Cache, Grid, Inputs, Results, Tables
from .feed import Feed, append_tokens, arrived_pages, fill_stage, first_pages, first_unwritten, step_positions
from .finish import finish_segment
from .latent_loop import loop_in_roles
from .parts import finish_or_leave, note_split
from .queries import fetch_queries, stage_queries
from .reports import forget_lost, report_stale, was_stale
from .rows import differ
from .schedule import count_units, find_run, next_segment, no_run, read_chunk, read_unit, readable_prefix
from .sight import is_spoilt
from .stages import prefetch_step
from .teams import publish_states
from .warp_loop import loop_in_warps
from .warpgroup_loop import loop_in_warpgroups


@gluon.jit
def _head_scale(scales: gl.tuple, head: gl.tensor) -> gl.tensor:
    return gl.load(cell(scales, (head,))) if len(scales) and len(scales.strides) == 1 else gl.to_tensor(1.0)


@gluon.jit
def _attend_segment(feed: Feed, inputs: Inputs, factors: gl.tuple, lead: gl.tensor, S: gl.constexpr) -> None:
    """Leaves each team's part in shared memory."""
    if S.appends and not S.prefix and first_unwritten(feed.segment, S) < feed.segment.last:
        append_tokens(feed, inputs, S)
    if S.wgmma and S.tail:
        loop_in_roles(feed, inputs, factors, lead, S)
    else:
        if S.wgmma:
            state, sight = loop_in_warpgroups(feed, inputs, factors[0], lead, S)
        else:
            state, sight = loop_in_warps(feed, inputs, factors[0], lead, S)
        warp_memory.wait(0)
        barrier()
        publish_states(state, factors[1], is_spoilt(feed.segment, sight, S), S)
    barrier()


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
        pages = arrived_pages(cache, first_pages(tables, batch, segment, S))
        feed = Feed(cache, tables, batch, segment, head, grid.depth)
        forget_lost(S)
        barrier()
        if S.speculates:
            if S.aligned and ~planned & (segment.first < segment.last):
                prefetch_step(cache, pages[0], step_positions(segment, segment.first, S), head, S)
            if run.size <= grid.early:
                admit_next_kernel(True)
            await_previous_kernel(True)
            chunk_now, row_now = read_chunk(batch, 0, S), read_unit(batch, run.unit, S)
            pages_now = first_pages(tables, batch, segment, S)
        fetched = fetch_queries(inputs, batch, segment, head, 0, S)
        factors = _head_scale(cache.k_scale, head), _head_scale(cache.v_scale, head)
        for stage in gl.static_range(S.stages):
            if stage < gl.minimum(first_unwritten(segment, S) - segment.first, grid.depth):
                fill_stage(feed, pages[stage], segment.first + stage, stage, S)
            if stage < S.stages - 1 or stage < grid.depth:
                warp_memory.commit()
        if segment.first + grid.lead >= segment.run_end:
            admit_next_kernel(S.overlap)

        if S.speculates:
            report_stale(turn, differ(chunk, chunk_now), S)
            stale, pages_now = differ(row, row_now), arrived_pages(cache, pages_now)
            if S.prefix:
                stale |= readable_prefix(batch, row.index, segment.end, S) != segment.request.length
            for stage in gl.static_range(S.stages):
                stale |= (pages[stage][0] != pages_now[stage][0]) | (pages[stage][1] != pages_now[stage][1])
            report_stale(turn, stale, S)
        stage_queries(fetched, inputs, batch, segment, head, S)
        barrier()
        planned = ~was_stale(turn, S)
        if S.tail:
            note_split(segment, scratch, S)
        if planned & (segment.first < segment.last):
            _attend_segment(feed, inputs, factors, grid.lead, S)
            if S.tail:
                finish_or_leave(results, batch, segment, head, scratch, S)
            else:
                finish_segment(results, batch, segment, head, grid, scratch, S)
        warp_memory.wait(0)
        run = rest
