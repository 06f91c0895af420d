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
from .stages import copy_side


@gluon.jit
def _full(stage: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.barriers_offset + 16 * stage + 8 * SIDE


@gluon.jit
def _free(stage: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return _full(stage + S.stages, SIDE, S)


@gluon.jit
def _await_side(stage: gl.tensor, phase: gl.tensor, SIDE: gl.constexpr, S: gl.constexpr) -> None:
    barriers.await_phase(_full(stage, SIDE, S), phase)
    if not S.lab & 4:
        barriers.show_to_tma()


@gluon.jit
def _load(feed: Feed, lead: gl.tensor, S: gl.constexpr) -> None:
    cache, tables, batch, segment, head, primed = feed
    pages = find_pages(tables, batch, segment.request, step_positions(segment, segment.first + primed, S), S)
    for slot in range(2 * primed):
        barriers.arrive_after_copies(_full(0, 0, S) + 8 * slot, False)
    stage, phase = barriers.advance(primed - 1, 1, S.stages)
    for step in range(segment.first + primed, segment.last):
        positions = step_positions(segment, step, S)
        later = find_pages(tables, batch, segment.request, positions + S.step, S)
        report_bad_pages(feed, pages, positions, S)
        for side in gl.static_range(2):
            barriers.await_phase(_free(stage, side, S), phase)
            if not S.lab & 16:
                copy_side(cache, pages, positions, head, stage, side, S)
            barriers.arrive_after_copies(_full(stage, side, S), S.aligned)
        stage, phase = barriers.advance(stage, phase, S.stages)
        pages = later
    barriers.await_phase(_free(stage, 0, S), phase)
    barriers.arrive_after_copies(_full(stage, 0, S), False)  # for the keys that the last step awaits in vain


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
    # The first stage is there, and each later one is awaited while a product runs.
    barriers.show_to_tma()
    for index in range(gl.maximum(segment.last - segment.first, 1)):  # a path around it makes ptxas serialise wgmma
        step = segment.first + index
        admit_near_end(feed, step, lead, S)
        _await_turn(S)
        scores = products.start_scores(tiles, stage, S)
        _pass_turn(S)
        _await_side(stage, phase, 1, S)
        logits, start = products.await_product(scores, 0, S), segment.begin + step * S.step
        barriers.arrive(_free(stage, 0, S), True)
        top, mass, weights, decay = softmax_step(top, mass, logits, scale, inputs, feed.batch, sight, start, stage, S)
        weighed, used = products.start_sums(tiles, weights.to(tiles.dtype), sums * decay, stage, S), stage
        stage, phase = barriers.advance(stage, phase, S.stages)
        _await_side(stage, phase, 0, S)
        sums = products.await_product(weighed, 0, S)
        barriers.arrive(_free(used, 1, S), True)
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
