"""The main loop, for each kind of product. It starts once the ring is filling and the queries are staged.

Both give each warp's total as in `device.merge`, of [warp, 1 or 16 or channel, query], and the queries' sight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from ...device.overlap import admit_next_kernel
from . import warp_products, warpgroup_products
from .arguments import Inputs
from .feed import Feed, fill_stage, later_pages
from .queries import read_factors, read_queries
from .sight import read_sight
from .softmax import absorb_step, empty_state
from .stages import await_ring, await_stage, meet_team


@gluon.jit
def _admit_near_end(feed: Feed, step: gl.tensor, lead: gl.tensor, S: gl.constexpr) -> None:
    if step + lead >= feed.segment.run_end:
        admit_next_kernel(S.overlap)


@gluon.jit
def loop_in_warps(feed: Feed, inputs: Inputs, key_factor: gl.tensor, lead: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """A stage is refilled as soon as it has been used."""
    CACHE: gl.constexpr = feed.cache.k.start.dtype.element_ty
    DTYPE: gl.constexpr = gl.float16 if S.itemsize == 1 else CACHE
    LAYOUT: gl.constexpr = warp_products.state_layout(S.warps)
    queries, factors = read_queries(DTYPE, LAYOUT, S), read_factors(LAYOUT, S) * key_factor
    segment, sight = feed.segment, read_sight(feed.batch, feed.segment, LAYOUT, S)
    state, stage = empty_state(LAYOUT, S), 0
    for step in range(segment.first, segment.last):
        _admit_near_end(feed, step, lead, S)
        await_stage(feed.depth, S)
        pages = later_pages(feed, step + feed.depth, stage, S)
        logits = warp_products.score(queries, stage, CACHE, S) * factors
        state = absorb_step(state, logits, inputs, feed.batch, sight, segment.begin + step * S.step, stage, CACHE, S)
        if step + feed.depth < segment.last:
            meet_team(S)
            fill_stage(feed, pages, step + feed.depth, stage, S)
        warp_memory.commit()
        stage = gl.where(stage == feed.depth - 1, 0, stage + 1)
    return state, sight


@gluon.jit
def loop_in_warpgroups(feed: Feed, inputs: Inputs, key_factor: gl.tensor, lead: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Of two stages, one is refilled while the tensor cores score the other."""
    DTYPE: gl.constexpr = feed.cache.k.start.dtype.element_ty
    LAYOUT: gl.constexpr = warpgroup_products.state_layout(S.warps)
    segment, sight = feed.segment, read_sight(feed.batch, feed.segment, LAYOUT, S)
    state, stage = empty_state(LAYOUT, S), 0
    for step in range(segment.first, segment.last):
        _admit_near_end(feed, step, lead, S)
        await_ring()
        pages = later_pages(feed, step + 1, stage, S)
        scores = warpgroup_products.start_scores(stage, DTYPE, S)
        if step + 1 < segment.last:
            fill_stage(feed, pages, step + 1, 1 - stage, S)
        warp_memory.commit()
        logits = warpgroup_products.await_product(scores, S) * (inputs.scale * key_factor)
        state = absorb_step(state, logits, inputs, feed.batch, sight, segment.begin + step * S.step, stage, DTYPE, S)
        stage = 1 - stage
    return state, sight
