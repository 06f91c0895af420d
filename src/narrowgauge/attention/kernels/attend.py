"""The attention kernel. A block walks its run of steps, and a *segment* is the part of that in one tile of queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.overlap import admit_next_kernel, await_previous_kernel
from ...device.ptx import shared_base, unhoisted
from ...device.views import axis, axis_beside, below, cell
from ...runtime.compat import barrier
from .addressing import find_pages, is_held, within_page
from .arguments import Batch, Cache, Grid, Inputs, Results, Tables
from .finish import merge_blocks, merge_teams, write_results
from .queries import identify, read_queries, read_sight, stage_queries
from .schedule import Request, Unit, count_units, find_run, read_costs, read_unit, run_rank, tile_and_step
from .softmax import attend_step, empty_state
from .stages import copy_step, meet_team, prefetch_step, step_tokens
from .tokens import load_heads, load_rotated, row_layout, store_tokens


@gluon.jit
def _append(
    cache: Cache, tables: Tables, inputs: Inputs, request: Request, head: gl.tensor, begin: gl.tensor, end: gl.tensor,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """A block stores the new tokens that it is about to read, so it need not wait for another to."""
    first_new, end = request.length - request.count, gl.minimum(end, request.length)
    for first in range(gl.maximum(begin, first_new), end, S.warps):
        positions = first + axis(1, S.warps, row_layout(S.warps, S.padded, S.warps))
        tokens, live = request.first + positions - first_new, positions < end
        pages, within = find_pages(tables, request, positions, S), within_page(positions, S)
        values = load_heads(cell(inputs.v, (tokens, head)), live, S)
        keys = load_rotated(cell(inputs.k, (tokens, head)), live, inputs.angles, tokens, positions, S)
        places = (pages[0], within, head), (pages[1], within, head)
        store_tokens(cache, places, keys, values, live & is_held(cache, pages), S)


@gluon.jit
def _fill_stage(
    cache: Cache, request: Request, pages: gl.tuple, positions: gl.tensor, head: gl.tensor, stage: gl.tensor,
    segment: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """A token that should be there and is not leaves the segment's number at the start of shared memory."""
    copy_step(cache, pages, positions, head, stage, S)
    warp_memory.store(shared_base(), segment, (positions < request.length) & ~is_held(cache, pages), 1)


@gluon.jit
def _attend_segment(
    cache: Cache, tables: Tables, batch: Batch, inputs: Inputs, unit: Unit, head: gl.tensor, work: gl.tuple,
    S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    segment, tile, first, last, admit_step = work
    CACHE: gl.constexpr = cache.k.start.dtype.element_ty
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S.warps, 1, 1], [1, 16, 8])
    if len(inputs.k):
        _append(cache, tables, inputs, unit.request, head, unit.begin + first * S.step, unit.begin + last * S.step, S)
    barrier()
    for stage in range(S.stages):
        if first + stage < last:
            positions = unit.begin + (first + stage) * S.step + step_tokens(S)
            pages = find_pages(tables, unit.request, positions, S)
            _fill_stage(cache, unit.request, pages, positions, head, stage, segment, S)
        warp_memory.commit()
    stage_queries(inputs, batch, unit, tile, head, S)
    sight = read_sight(batch, unit, tile, MMA, S)
    factor = gl.load(cell(cache.v_scale, (head,))) if len(cache.v_scale) and not S.token_scales[1] else 1.0
    key_factor = gl.load(cell(cache.k_scale, (head,))) if len(cache.k_scale) and not S.token_scales[0] else 1.0
    barrier()
    DTYPE: gl.constexpr = gl.float16 if S.itemsize == 1 else CACHE
    operand, factors = read_queries(DTYPE, gl.DotOperandLayout(1, MMA, 4 // S.itemsize), MMA, S)
    queries = operand, factors * key_factor

    state, stage = empty_state(MMA, S), 0
    for step in range(first, last):
        start = unit.begin + step * S.step
        positions = start + S.stages * S.step + step_tokens(S)
        pages = find_pages(tables, unit.request, positions, S)
        if step >= admit_step:
            admit_next_kernel(S.overlap)
        warp_memory.wait(S.stages - 1)
        meet_team(S)
        state = attend_step(state, queries, inputs, batch, sight, start, stage, CACHE, S)
        if step + S.stages < last:
            meet_team(S)
            _fill_stage(cache, unit.request, pages, positions, head, stage, segment, S)
        warp_memory.commit()
        stage = gl.where(stage == S.stages - 1, 0, stage + 1)
    barrier()
    lost = warp_memory.load(shared_base(), gl.int32, 1) == segment
    return merge_teams(state, factor, (lost & (sight[1] > 0)) | ~unit.request.sound, S)


@gluon.jit
def _hint(
    cache: Cache, tables: Tables, unit: Unit, head: gl.tensor, first: gl.tensor, steps: gl.tensor, S: gl.constexpr
) -> None:
    """Bring tokens into L2. If the lengths or the table are still to change, that is merely wasted."""
    for step in range(first, gl.minimum(first + steps, unit.steps)):
        positions = unit.begin + step * S.step + step_tokens(S)
        prefetch_step(cache, find_pages(tables, unit.request, positions, S), positions, head, S)


@gluon.jit
def _finish_segment(
    total: gl.tuple, results: Results, batch: Batch, unit: Unit, tile: gl.tensor, start: gl.tensor, share: gl.tensor,
    grid: Grid, scratch: gl.tuple, S: gl.constexpr,
) -> None:  # fmt: skip
    """`start` is where the tile's steps begin."""
    query = tile * S.rows + axis_beside(total[2], 1, S.held_rows)
    token, head, live = identify(unit, query, unhoisted(gl.program_id(0) % grid.heads), S)
    live &= query < (tile + 1) * S.rows
    before, after = run_rank(grid) * share - start, start + unit.steps - (run_rank(grid) + 1) * share
    if (before > 0) | (after > 0):
        size = gl.minimum(share, 1 << 30).to(gl.int32)
        rank = gl.cdiv(gl.maximum(before, 0).to(gl.int32), size)
        blocks = rank + 1 + gl.cdiv(gl.maximum(after, 0).to(gl.int32), size)
        total = merge_blocks(total, live, rank, blocks, grid, scratch, S)
    if before <= 0:
        write_results(total, results, (token, head), live, below(unit.request.row, batch.rows), S)


@gluon.jit
def attend(
    cache: Cache, tables: Tables, batch: Batch, inputs: Inputs, results: Results, grid: Grid, scratch: gl.tuple,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """The loop's first round is a rehearsal while the previous kernel is still at work: it only finds and prefetches
    the run's first tokens. The launch over shared prefixes need not wait, as its first launch did before admitting it.
    """
    # The word for faults. As Gluon's only buffer it comes first, and without one there would be no `shared_base`.
    faults = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    faults.store(gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [S.warps], [0])))
    REHEARSES: gl.constexpr = S.overlap and not S.prefix
    head, units, segment = gl.program_id(0) % grid.heads, count_units(batch, S), 0 if REHEARSES else 1
    costs = read_costs(batch, 0, S)
    share, at, stop, index, start = find_run(batch, grid, costs, S.chunk if REHEARSES else units, S)
    while (segment == 0) | ((at < stop) & (index < units)):
        unit = read_unit(batch, index, S)
        tile, first = tile_and_step(unit, at - start, S)
        left = gl.minimum(stop - at, 1 << 30).to(gl.int32)
        if REHEARSES and segment == 0:
            if S.aligned and units <= S.chunk:
                _hint(cache, tables, unit, head, first, gl.minimum(left, grid.hinted), S)
            await_previous_kernel(True)
            settled = read_costs(batch, 0, S)
            if (units > S.chunk) | (gl.max((settled != costs).to(gl.int32)) > 0):
                share, at, stop, index, start = find_run(batch, grid, settled, units, S)
        else:
            if left <= grid.lead:
                admit_next_kernel(S.overlap)
            if (tile < unit.tiles) & (first < unit.steps):
                work = segment, tile, first, gl.minimum(first + left, unit.steps), first + left - grid.lead
                total = _attend_segment(cache, tables, batch, inputs, unit, head, work, S)
                _finish_segment(total, results, batch, unit, tile, at - first, share, grid, scratch, S)
            period = (unit.steps + S.idle_steps).to(gl.int64)
            at = gl.maximum(at, start + gl.minimum(tile + 1, unit.tiles) * period)
            if tile + 1 >= unit.tiles:
                index += 1
                start += unit.tiles * period
        segment += 1
