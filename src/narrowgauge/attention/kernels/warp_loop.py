"""The main loop by mma.sync. It starts once the ring is filling and the queries are staged."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...device import warp_memory
from . import warp_products
from .arguments import Inputs
from .feed import Feed, admit_near_end, fill_stage, later_pages
from .queries import read_factors, read_queries
from .sight import read_sight
from .softmax import empty_state, softmax_step
from .stages import await_stage, meet_team


@gluon.jit
def loop_in_warps(feed: Feed, inputs: Inputs, key_factor: gl.tensor, lead: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Gives each warp's state, as in `softmax`, and the queries' sight. A stage is refilled as soon as it is used."""
    CACHE: gl.constexpr = feed.cache.k.start.dtype.element_ty
    DTYPE: gl.constexpr = gl.float16 if S.itemsize == 1 else CACHE
    LAYOUT: gl.constexpr = warp_products.state_layout(S.warps)
    queries, factors = read_queries(DTYPE, LAYOUT, S), read_factors(LAYOUT, S) * key_factor
    segment, sight = feed.segment, read_sight(feed.batch, feed.segment, LAYOUT, S)
    top, mass, sums = empty_state(LAYOUT, S)
    stage = 0
    for step in range(segment.first, segment.last):
        admit_near_end(feed, step, lead, S)
        await_stage(feed.depth, S)
        pages = later_pages(feed, step + feed.depth, stage, S)
        logits, start = warp_products.score(queries, stage, CACHE, S), segment.begin + step * S.step
        if S.tail:  # whose queries the registers have no room to keep
            logits += warp_products.score(read_queries(DTYPE, LAYOUT, S.keys), stage, CACHE, S.keys)
        top, mass, weights, decay = softmax_step(top, mass, logits, factors, inputs, feed.batch, sight, start, stage, S)
        sums = warp_products.weigh(weights.to(DTYPE), sums * decay, stage, CACHE, S)
        if step + feed.depth < segment.last:
            meet_team(S)
            fill_stage(feed, pages, step + feed.depth, stage, S)
        warp_memory.commit()
        stage = gl.where(stage == feed.depth - 1, 0, stage + 1)
    return (top, mass, sums), sight
