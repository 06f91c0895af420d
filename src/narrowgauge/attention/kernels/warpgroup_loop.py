"""The main loops by wgmma, over a ring of two stages. They start once it is filling and the queries are staged.

A warp stalls while its copies queue. Where two blocks share a processor, each covers for the other. A block that is
alone has a further warpgroup to make the copies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import barriers, turns, warp_memory
from ...device.ptx import shared_base
from ...runtime.compat import barrier
from . import warpgroup_products as products
from .addressing import find_pages
from .arguments import Inputs
from .feed import Feed, admit_near_end, fill_stage, later_pages, report_bad_pages, step_positions
from .sight import Sight, read_sight
from .softmax import empty_state, softmax_step
from .stages import copy_side


@gluon.jit
def _await_ring() -> None:
    warp_memory.wait(0)
    barriers.fence_proxies()
    barrier()


@gluon.jit
def _copy_and_multiply(
    tiles: gl.shared_memory_descriptor, feed: Feed, inputs: Inputs, sight: Sight, gain: gl.tensor, lead: gl.tensor,
    S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """One stage is refilled while the tensor cores score the other."""
    top, mass, sums = empty_state(products.state_layout(S.warps), S)
    segment, stage = feed.segment, 0
    for step in range(segment.first, segment.last):
        admit_near_end(feed, step, lead, S)
        _await_ring()
        pages = later_pages(feed, step + 1, stage, S)
        scoring = products.start_scores(tiles, stage, S)
        if step + 1 < segment.last:
            fill_stage(feed, pages, step + 1, 1 - stage, S)
        warp_memory.commit()
        logits, start = products.await_product(scoring, S), segment.begin + step * S.step
        top, mass, weights, decay = softmax_step(top, mass, logits, gain, inputs, feed.batch, sight, start, stage, S)
        sums = products.await_product(products.start_sums(tiles, weights.to(tiles.dtype), sums * decay, stage, S), S)
        stage = 1 - stage
    return top, mass, sums


@gluon.jit
def _full(stage: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """K and V have barriers of their own, so that each is refilled as soon as it has been used."""
    return shared_base() + S.barriers_offset + 16 * stage + 8 * SIDE


@gluon.jit
def _free(stage: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return _full(stage + S.stages, SIDE, S)


@gluon.jit
def _await_side(stage: gl.tensor, phase: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> None:
    barriers.await_phase(_full(stage, SIDE, S), phase)
    barriers.fence_proxies()


@gluon.jit
def _copy(feed: Feed, S: gl.constexpr) -> None:
    """The steps after those that first filled the ring."""
    cache, tables, batch, segment, head, _ = feed
    pages = find_pages(tables, batch, segment.request, step_positions(segment, segment.first + S.stages, S), S)
    for slot in gl.static_range(2 * S.stages):
        barriers.arrive_after_copies(_full(0, 0, S) + 8 * slot, False)
    stage, phase = 0, 0
    for step in range(segment.first + S.stages, segment.last):
        positions = step_positions(segment, step, S)
        later = find_pages(tables, batch, segment.request, positions + S.step, S)
        report_bad_pages(feed, pages, positions, S)
        for side in gl.static_range(2):
            barriers.await_phase(_free(stage, side, S), phase)
            copy_side(cache, pages, positions, head, stage, side, S)
            barriers.arrive_after_copies(_full(stage, side, S), S.aligned)
        stage, phase = barriers.advance(stage, phase, S.stages)
        pages = later
    barriers.await_phase(_free(stage, 0, S), phase)
    barriers.arrive_after_copies(_full(stage, 0, S), False)  # the last step too awaits the keys of a next one


@gluon.jit
def _multiply(
    tiles: gl.shared_memory_descriptor, feed: Feed, inputs: Inputs, sight: Sight, gain: gl.tensor, lead: gl.tensor,
    S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each product's operand is awaited while the product before it runs."""
    top, mass, sums = empty_state(products.state_layout(S.warps), S)
    segment, warpgroup, stage, phase = feed.segment, turns.own_warpgroup(), 0, 0
    _await_ring()
    turns.begin_turns(warpgroup)
    for index in range(gl.maximum(segment.last - segment.first, 1)):  # a path around it makes ptxas serialise wgmma
        step = segment.first + index
        admit_near_end(feed, step, lead, S)
        turns.await_turn(warpgroup)
        scoring = products.start_scores(tiles, stage, S)
        turns.pass_turn(warpgroup)
        _await_side(stage, phase, 1, S)
        logits, start = products.await_product(scoring, S), segment.begin + step * S.step
        barriers.arrive(_free(stage, 0, S), True)
        top, mass, weights, decay = softmax_step(top, mass, logits, gain, inputs, feed.batch, sight, start, stage, S)
        weighing, used = products.start_sums(tiles, weights.to(tiles.dtype), sums * decay, stage, S), stage
        stage, phase = barriers.advance(stage, phase, S.stages)
        _await_side(stage, phase, 0, S)
        sums = products.await_product(weighing, S)
        barriers.arrive(_free(used, 1, S), True)
    turns.end_turns(warpgroup)
    return top, mass, sums


@gluon.jit
def loop_in_warpgroups(feed: Feed, inputs: Inputs, key_factor: gl.tensor, lead: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Gives what `loop_in_warps` does."""
    tiles = products.declare_tiles(feed.cache.k.start.dtype.element_ty, S)
    sight, gain = read_sight(feed.batch, feed.segment, products.state_layout(S.warps), S), inputs.scale * key_factor
    if S.copies_apart:
        barriers.create(_full(0, 0, S), 2 * S.stages, 128)
        barriers.create(_free(0, 0, S), 2 * S.stages, S.warps)
        top, mass, sums = gl.warp_specialize(
            [(_multiply, (tiles, feed, inputs, sight, gain, lead, S)), (_copy, (feed, S.copiers))],
            [4],
            [S.copier_registers],
        )
        barriers.destroy(_full(0, 0, S), 4 * S.stages)
    else:
        top, mass, sums = _copy_and_multiply(tiles, feed, inputs, sight, gain, lead, S)
    return (top, mass, sums), sight
