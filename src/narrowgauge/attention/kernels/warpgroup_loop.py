"""The main loop by wgmma. It starts once the first stages are filling and the queries are staged.

A warp stalls while its copies queue, so a further warpgroup makes them. K and V have barriers of their own, because a
step's values are weighed beside the next step's scores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import barriers, warp_memory
from ...device.ptx import execute, shared_base
from ...runtime.compat import barrier
from . import warpgroup_products as products
from .addressing import find_pages
from .arguments import Inputs
from .feed import Feed, admit_near_end, report_bad_pages, step_positions
from .sight import Sight, read_sight
from .softmax import empty_state, softmax_step
from .stages import copy_side, step_tokens, threads


@gluon.jit
def _full(stage: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.barriers_offset + 16 * stage + 8 * SIDE


@gluon.jit
def _free(stage: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return _full(stage + S.stages, SIDE, S)


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, S: gl.constexpr) -> gl.tuple:
    wraps = stage == S.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _load(feed: Feed, lead: gl.tensor, S: gl.constexpr) -> None:
    cache, tables, batch, segment, head, primed = feed
    pages = find_pages(tables, batch, segment.request, step_positions(segment, segment.first + primed, S), S)
    for slot in range(2 * primed):
        barriers.arrive_after_copies(_full(0, 0, S) + 8 * slot, False)
    stage, phase = _advance(primed - 1, 1, S)
    for step in range(segment.first + primed, segment.last):
        positions = step_positions(segment, step, S)
        later = find_pages(tables, batch, segment.request, positions + S.step, S)
        report_bad_pages(feed, pages, positions, S)
        for side in gl.static_range(2):
            barriers.await_phase(_free(stage, side, S), phase)
            if S.lab & 128:
                warp, lane = threads(S)
                token = step_tokens(S)
                go = (lane < S.warp_tokens) & (lane % 16 < 2)
                target = (
                    shared_base()
                    + stage * S.stage_bytes
                    + side * S.side_bytes
                    + (token & -16) * 128
                    + lane % 2 * (128 * S.tokens)
                )
                gl.inline_asm_elementwise(
                    "{ .reg .pred p; setp.ne.b32 p, $1, 0; @!p mbarrier.arrive.shared.b64 _, [$2]; @p mbarrier.arrive.expect_tx.shared.b64 _, [$2], 2048;"
                    "@p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$3], [$4, {$5, $6}], [$2]; }",
                    "=r,r,r,r,l,r,r",
                    [
                        go.to(gl.int32),
                        _full(stage, side, S),
                        target,
                        cache[side].start.to(gl.int64) - 1024,
                        head * 128 + lane % 2 * 64,
                        gl.maximum(pages[side], 0) * 16,
                    ],
                    gl.int32,
                    False,
                    1,
                )
            else:
                if not S.lab & 16:
                    copy_side(cache, pages, positions, head, stage, side, S)
                barriers.arrive_after_copies(_full(stage, side, S), S.aligned)
        stage, phase = _advance(stage, phase, S)
        pages = later


@gluon.jit
def _signal(TEXT: gl.constexpr, OTHER: gl.constexpr, condition: gl.tensor, S: gl.constexpr) -> None:
    if S.warps == 8 and S.lab & 1:
        group = barriers.thread_index() // 128
        gl.inline_asm_elementwise(TEXT, "=r,r", [8 + (group ^ OTHER)], gl.int32, False, 1)


@gluon.jit
def _await_turn(S: gl.constexpr) -> None:
    """Two warpgroups use the tensor cores in turn, so that one multiplies while the other exponentiates."""
    _signal("bar.sync $1, 256;", 0, True, S)


@gluon.jit
def _pass_turn(S: gl.constexpr) -> None:
    _signal("bar.arrive $1, 256;", 1, True, S)


@gluon.jit
def _multiply(
    tiles: gl.shared_memory_descriptor, feed: Feed, inputs: Inputs, sight: Sight, scale: gl.tensor, lead: gl.tensor,
    S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    segment = feed.segment
    top, mass, sums = empty_state(products.state_layout(S.warps), S)
    warp_memory.wait(0)
    barrier()
    if S.warps == 8 and S.lab & 1:
        execute("{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.ge.u32 p, t, 128; @p bar.arrive 8, 256; }")
    stage, phase = 0, 0
    if S.lab & 32:
        for index in range(gl.maximum(segment.last - segment.first, 1)):
            for side in gl.static_range(2):
                barriers.await_phase(_full(stage, side, S), phase)
                barriers.arrive(_free(stage, side, S), True)
            stage, phase = _advance(stage, phase, S)
        sums = products.await_product(
            products.start_sums(
                tiles,
                gl.zeros([S.warps, S.tokens, S.columns], tiles.dtype, products.state_layout(S.warps)),
                sums,
                stage,
                S,
            ),
            0,
            S,
        )
    elif S.lab & 2:
        for index in range(gl.maximum(segment.last - segment.first, 1)):
            step = segment.first + index
            admit_near_end(feed, step, lead, S)
            barriers.await_phase(_full(stage, 0, S), phase)
            if not S.lab & 4:
                execute("fence.proxy.async.shared::cta;")
            _await_turn(S)
            scores = products.start_scores(tiles, stage, S)
            _pass_turn(S)
            logits = products.await_product(scores, 0, S) * scale
            barriers.arrive(_free(stage, 0, S), True)
            start = segment.begin + step * S.step
            top, mass, exponentials, decay = softmax_step(top, mass, logits, inputs, feed.batch, sight, start, stage, S)
            barriers.await_phase(_full(stage, 1, S), phase)
            if not S.lab & 4:
                execute("fence.proxy.async.shared::cta;")
            sums = products.await_product(
                products.start_sums(tiles, exponentials.to(tiles.dtype), sums * decay, stage, S), 0, S
            )
            barriers.arrive(_free(stage, 1, S), True)
            stage, phase = _advance(stage, phase, S)
    else:
        # The first step weighs its own values by zero, which spares a second copy of the loop's code.
        weights = gl.zeros([S.warps, S.tokens, S.columns], tiles.dtype, products.state_layout(S.warps))
        before, phase_before = 0, 0
        for index in range(gl.maximum(segment.last - segment.first, 1)):  # a path around it makes ptxas serialise wgmma
            step = segment.first + index
            admit_near_end(feed, step, lead, S)
            barriers.await_phase(_full(stage, 0, S), phase)
            barriers.await_phase(_full(before, 1, S), phase_before)
            if not S.lab & 4:
                execute("fence.proxy.async.shared::cta;")
            _await_turn(S)
            scores = products.start_scores(tiles, stage, S)
            weighing = products.start_sums(tiles, weights, sums, before, S)
            _pass_turn(S)
            logits = products.await_product(scores, 1, S) * scale
            barriers.arrive(_free(stage, 0, S), True)
            start = segment.begin + step * S.step
            top, mass, exponentials, decay = softmax_step(top, mass, logits, inputs, feed.batch, sight, start, stage, S)
            if S.lab & 8:
                barriers.await_phase(_full(before, 1, S), phase_before)
            sums = products.await_product(weighing, 0, S) * decay
            barriers.arrive(_free(before, 1, S), index > 0)
            weights, before, phase_before = exponentials.to(tiles.dtype), stage, phase
            stage, phase = _advance(stage, phase, S)
        barriers.await_phase(_full(before, 1, S), phase_before)
        execute("fence.proxy.async.shared::cta;")
        sums = products.await_product(products.start_sums(tiles, weights, sums, before, S), 0, S)
    if S.warps == 8 and S.lab & 1:
        execute("{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.lt.u32 p, t, 128; @p bar.sync 8, 256; }")
    return top, mass, sums


@gluon.jit
def loop_in_warpgroups(feed: Feed, inputs: Inputs, key_factor: gl.tensor, lead: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Gives what `loop_in_warps` does."""
    tiles = products.declare_tiles(feed.cache.k.start.dtype.element_ty, S)
    sight = read_sight(feed.batch, feed.segment, products.state_layout(S.warps), S)
    barriers.create(_full(0, 0, S), 2 * S.stages, 128)
    barriers.create(_free(0, 0, S), 2 * S.stages, S.warps)
    state = gl.warp_specialize(
        [
            (_multiply, (tiles, feed, inputs, sight, inputs.scale * key_factor, lead, S)),
            (_load, (feed, lead, S.loaders)),
        ],
        [4],
        [S.loader_registers],
    )
    barriers.destroy(_full(0, 0, S), 4 * S.stages)
    return (state[0], state[1], state[2]), sight
