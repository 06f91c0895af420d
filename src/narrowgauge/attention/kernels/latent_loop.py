"""MLA's main loop by wgmma, for tiles of up to 64 queries. It starts once the ring is filling and they are staged.

Their sums take half a processor's registers, so the warpgroups have roles. One copies the tokens, one scores them, and
the block's own two weigh half the channels each. A stage goes round them in that order. The weights take the place of
its tails, which scoring has used up.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...device import barriers, warp_memory
from ...device.merge import as_part
from ...device.ptx import pinned, shared_base, unhoisted
from ...device.views import axis, own_strides
from ...runtime.compat import await_products, barrier
from . import warpgroup_products as products
from .addressing import find_pages
from .arguments import Cache, Inputs, Tables
from .feed import Feed, admit_near_end, report_bad_pages, step_positions
from .queries import read_factors, warp_rows
from .sight import is_spoilt, read_sight
from .softmax import empty_state, softmax_step
from .stages import copy_step, prefetch_step, stage_start, swizzled, widen_side

FULL, SCORED, FREE = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
DECAY, TOP, MASS = gl.constexpr(0), gl.constexpr(2), gl.constexpr(3)  # the first has a place for each stage


@gluon.jit
def _signal(KIND: gl.constexpr, stage: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return shared_base() + S.barriers_offset + 8 * (KIND * S.stages + stage)


@gluon.jit
def _number(kind: gl.tensor, row: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """What the scorers tell the weighers about a row."""
    return shared_base() + S.numbers_offset + 4 * (kind * S.part_rows + row)


@gluon.jit
def _steps(feed: Feed) -> gl.tensor:
    return gl.maximum(feed.segment.last - feed.segment.first, 1)  # a path around a loop makes ptxas serialise wgmma


@gluon.jit
def _copy(feed: Feed, S: gl.constexpr) -> None:
    """The weighers have filled the ring, and free each stage a first time when it has arrived."""
    cache, tables, batch, segment, head, _ = feed
    cache = Cache(cache.k, own_strides(cache.v), own_strides(cache.k_scale), own_strides(cache.v_scale), cache.pages)
    if len(tables.pages):
        tables = Tables((own_strides(tables.pages[0]),), tables.entries, tables.beams, tables.beam_width)
    pages = find_pages(tables, batch, segment.request, step_positions(segment, segment.first + S.stages, S), S)
    stage, phase = 0, 0
    for step in range(segment.first, segment.last):
        if step < segment.first + S.stages:
            barriers.await_phase(_signal(FREE, stage, S), phase)
        else:
            positions = step_positions(segment, step, S)
            later = find_pages(tables, batch, segment.request, positions + S.step, S)
            report_bad_pages(feed, pages, positions, S)
            prefetch_step(cache, pages, positions, head, S)  # with both stages in use, only L2 can take it yet
            barriers.await_phase(_signal(FREE, stage, S), phase)
            copy_step(cache, pages, positions, head, stage, S)
            pages = later
        if S.widens:
            warp_memory.commit()
            warp_memory.wait(0)
            widen_side(stage, cache.k.start.dtype.element_ty, S)
            widen_side(stage, cache.k.start.dtype.element_ty, S.keys)
        barriers.arrive_after_copies(_signal(FULL, stage, S), not S.widens)
        stage, phase = barriers.advance(stage, phase, S.stages)


@gluon.jit
def _leave_weights(weights: gl.tensor, stage: gl.tensor, S: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = weights.type.layout
    row, token = warp_rows(LAYOUT, S), axis(1, S.tokens, LAYOUT)
    warp_memory.store(swizzled(stage_start(stage, 0, S), row, token // 8, S) + token % 8 * 2, weights, True, 2)


@gluon.jit
def _score(tiles: gl.tuple, feed: Feed, inputs: Inputs, key_factor: gl.tensor, S: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = products.state_layout(S.warps)
    segment, row, sight = feed.segment, warp_rows(LAYOUT, S), read_sight(feed.batch, feed.segment, LAYOUT, S)
    gain = (read_factors(LAYOUT, S) if S.widens else inputs.scale) * key_factor
    top, mass, _ = empty_state(LAYOUT, S)
    stage, phase = 0, 0
    for index in range(_steps(feed)):
        barriers.await_phase(_signal(FULL, stage, S), phase)
        barriers.fence_proxies()
        scoring = gl.zeros([S.part_rows, S.tokens], gl.float32, products.mma_layout(S.warps, S.tokens))
        last = unhoisted(S.stages)  # or the queries' descriptors would each take two registers
        for piece in gl.static_range(2):
            queries, keys = tiles[piece].index(last), tiles[piece].index(stage).permute((1, 0))
            scoring = warpgroup_mma(queries, keys, scoring, use_acc=piece > 0, is_async=True)
        logits, start = products.await_product(scoring, S), segment.begin + (segment.first + index) * S.step
        top, mass, weights, decay = softmax_step(top, mass, logits, gain, inputs, feed.batch, sight, start, stage, S)
        barrier()  # every warp reads all the tails
        _leave_weights(weights.to(tiles[0].dtype), stage, S.keys)
        warp_memory.store(_number(DECAY + stage, row, S), decay, True, 1)
        barriers.fence_proxies()
        barriers.arrive_after_copies(_signal(SCORED, stage, S), False)
        stage, phase = barriers.advance(stage, phase, S.stages)
    mass = gl.where(is_spoilt(segment, sight, S), float("nan"), gl.sum(mass, 1)[:, None, :])
    warp_memory.store(_number(TOP, row, S), top, True, 1)
    warp_memory.store(_number(MASS, row, S), mass, True, 1)


@gluon.constexpr_function
def _sums_layout(channels: int) -> gl.NVMMADistributedLayout:
    """ptxas refuses a product of 256 columns in a kernel that starts with 128 registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, min(channels // 2, 128), 16])


@gluon.jit
def _read_numbers(kind: gl.tensor, S: gl.constexpr) -> gl.tensor:
    row = gl.arange(0, S.part_rows, gl.SliceLayout(1, _sums_layout(S.padded)))
    return warp_memory.load(_number(kind, row, S), gl.float32, 1)


@gluon.jit
def _weigh(tiles: gl.tuple, feed: Feed, lead: gl.tensor, S: gl.constexpr) -> gl.tuple:
    for first in gl.static_range(S.stages):
        warp_memory.wait(S.stages - 1 - first)
        barriers.arrive(_signal(FREE, first, S), True)
    sums, stage, phase = gl.zeros([S.part_rows, S.padded], gl.float32, _sums_layout(S.padded)), 0, 0
    for index in range(_steps(feed)):
        admit_near_end(feed, feed.segment.first + index, lead, S)
        barriers.await_phase(_signal(SCORED, stage, S), phase)
        sums *= _read_numbers(DECAY + stage, S)[:, None]
        sums = await_products(0, (warpgroup_mma(tiles[1].index(stage), tiles[0].index(stage), sums, is_async=True),))
        barriers.arrive(_signal(FREE, stage, S), True)
        stage, phase = barriers.advance(stage, phase, S.stages)
    return (sums,)


@gluon.jit
def _publish(sums: gl.tensor, factor: gl.tensor, S: gl.constexpr) -> None:
    """As `teams.publish_states` does."""
    LAYOUT: gl.constexpr = sums.type.layout
    LANES: gl.constexpr = 6 | LAYOUT.instr_shape[1]  # the bits of a channel that differ between threads
    factors, logs = as_part((_read_numbers(TOP, S), _read_numbers(MASS, S), 1.0), factor)
    starts = shared_base() + gl.arange(0, S.part_rows, gl.SliceLayout(1, LAYOUT)) * S.part_bytes
    channel = gl.arange(0, S.padded, gl.SliceLayout(0, LAYOUT))[None, :]
    addresses = pinned(starts[:, None] + 4 * (channel & LANES)) + 4 * (channel & ~LANES)
    warp_memory.store(addresses, sums * factors[:, None], True, 2)
    warp_memory.store(starts + 4 * S.padded, logs, True, 1)


@gluon.jit
def loop_in_roles(feed: Feed, inputs: Inputs, factors: gl.tuple, lead: gl.tensor, S: gl.constexpr) -> None:
    """Leaves the block's part in shared memory."""
    DTYPE: gl.constexpr = gl.float16 if S.widens else feed.cache.k.start.dtype.element_ty
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    # The stages and then the queries. Gluon lays out its buffers from the largest down, as `S` does.
    tiles = (
        gl.allocate_shared_memory(DTYPE, [S.stages + 1, S.tokens, S.padded], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [S.stages + 1, S.tokens, S.keys.padded], SWIZZLED),
    )
    barriers.create(_signal(FULL, 0, S), 2 * S.stages, 128)
    barriers.create(_signal(FREE, 0, S), S.stages, S.warps)
    (sums,) = gl.warp_specialize(
        [
            (_weigh, (tiles, feed, lead, S)),
            (_score, (tiles, feed, inputs, factors[0], S.copiers)),
            (_copy, (feed, S.copiers)),
        ],
        [4, 4],
        [S.scorer_registers, S.copier_registers],
    )
    barriers.destroy(_signal(FULL, 0, S), 3 * S.stages)
    _publish(sums, factors[1], S)
