"""Launch settings for FP8 weights, as pure functions of the shapes and the card.

While the weight's bytes are what counts, rules choose. Beyond that, the tile with the least estimated time wins.
"""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import lru_cache

from ...device.arguments import Work
from ...runtime.card import HANDOVER_BYTES, RESERVED_BYTES, Card
from ...runtime.sizes import ceil_div
from .. import config as common
from ..expert_config import few_rows_for_experts, packed_tiles
from ..settings import FewRows, Product
from .settings import Problem, Shape, Tiled

BAND_TOKENS = 2048  # whose tiles take a weight tile before the next, so that both stay in L2
MOST_SHARERS = 8  # of a tile in stream-K, whose owner reads their sums one after another
# Measured on Hopper, in microseconds.
BLOCK_TIME = {(64, 64): 0.23, (128, 64): 0.25, (128, 128): 0.42, (256, 128): 0.78}  # of a tile, for 128 columns
CLUSTER_TIME = {1: 0.0, 2: 2.0, 4: 4.5}
HANDOVER_TIME = 0.65  # for each 128 x 128 sums that stream-K passes between blocks
RAGGED_BLOCK_TIME = 0.58  # of a 128 x 128 tile, whose scales vary both ways
QUANTIZING_TIME = 0.85  # of 128 x 128 values, on one processor
BYTES_PER_MICROSECOND = 3e6
UNSHARED_BYTES_PER_MICROSECOND = 44e3  # from L2 to a processor that is out of step with the others, as in stream-K


def bucket(problem: Problem, shape: Shape) -> int:
    rows = ceil_div(shape.rows, shape.groups) if problem.formats.packed else shape.rows
    return 384 if 256 < rows <= 384 else common.bucket(rows)  # an odd number of tiles


def _as_product(problem: Problem, shape: Shape) -> Product:
    return Product(shape.height, shape.width, 8, 128, problem.formats.w_slot, False)


def fitted(
    problem: Problem, card: Card, tokens: int, features: int, *, swapped: bool, warpgroups: int, blocks: int = 1,
    cluster: int | None = None, stream: bool = False, residents: int = 1,
) -> Tiled:  # fmt: skip
    """With as many stages as there is room for. Without a `cluster`, blocks are persistent."""
    if swapped or problem.gathers:  # those tiles never copy scales in bulk, so one kernel serves every layout
        problem = replace(problem, dense_scales=(False, False))
    settings = Tiled(
        **{field.name: getattr(problem, field.name) for field in fields(problem)},
        tokens=tokens,
        features=features,
        swapped=swapped,
        warpgroups=warpgroups,
        blocks=blocks,
        cluster=cluster or 1,
        single_tile=cluster is not None,
        stream=stream,
        residents=residents,
        stages=16,
    )
    while settings.shared_bytes + HANDOVER_BYTES > card.shared_bytes // residents - RESERVED_BYTES:
        settings = replace(settings, stages=settings.stages - 1)
    return settings


@lru_cache(maxsize=4096)
def choose(problem: Problem, shape: Shape, card: Card, normed: bool = False) -> FewRows | Tiled:
    """`shape.rows` is a bucket, of each group's rows."""
    wide, weight = problem.formats.x_scales is None, _as_product(problem, shape)._replace(normed=normed)
    if problem.ragged:
        return fitted(problem, card, 128, 128, swapped=False, warpgroups=2)
    if problem.owned or (problem.counted and (not card.hopper or (wide and shape.rows <= 4 and shape.width >= 2048))):
        return few_rows_for_experts(shape.rows, problem.owned, weight, card)
    # mma.sync widens codes more cheaply than wgmma, but each of its blocks reads all of x.
    few = (
        wide
        and not problem.counted
        and shape.width > 4096
        and shape.rows * ceil_div(weight.strips, card.processors) <= 8
    )
    if few or normed or not card.hopper:
        return common.few_rows(min(shape.rows, 16), weight, card)
    if problem.counted:
        return _for_counts(problem, shape, card)
    if wide and not problem.gated and shape.rows > 64 and 2 * _tiles(128, 128, shape) > card.processors:
        return fitted(problem, card, 128, 128, swapped=True, warpgroups=2)
    if wide or shape.rows <= 64:
        return _for_few_tokens(problem, shape, card)
    return min(_options(problem, shape, card), key=lambda option: _microseconds(option, shape, card))


def _tiles(tokens: int, features: int, shape: Shape) -> int:
    return shape.groups * ceil_div(shape.rows, tokens) * ceil_div(shape.height, features)


def _takes_largest_tile(problem: Problem) -> bool:
    """It leaves no registers for a scale for each row, and no room to stage fp32."""
    return not problem.by_row and problem.out_bytes == 2


def _persistent_for_few(problem: Problem, tokens: int, card: Card) -> Tiled:
    features, blocks = (128, 1) if problem.gated else (64, 1 + (tokens < 64))  # a thread must hold both gate and up
    return fitted(problem, card, tokens, features, swapped=True, warpgroups=1, blocks=blocks, residents=2)


def _for_counts(problem: Problem, shape: Shape, card: Card) -> Tiled:
    """Packed groups get room for twice their mean. A capacity says little, so tiles stay small enough to skip."""
    rows = shape.rows * (2 if problem.formats.packed else 1)
    if rows <= 64 or not problem.formats.x_scales:
        return _persistent_for_few(problem, min(max(rows, 16), 64), card)
    pairs_up = shape.height > 768 or ceil_div(shape.height, 128) % 2 == 0  # an odd weight tile leaves blocks idle
    largest = problem.formats.packed and shape.rows >= 256 and pairs_up and _takes_largest_tile(problem)
    return fitted(problem, card, 256 if largest else 128, 128, swapped=False, warpgroups=2)


def _for_few_tokens(problem: Problem, shape: Shape, card: Card) -> Tiled:
    """If all blocks can run at once, each takes one tile or part of one. They leave room for the next kernel's."""
    tokens, processors = min(max(shape.rows, 16), 64), card.processors
    if tokens == 16 and shape.width <= 512 and problem.formats.x_scales and 1 < _tiles(16, 64, shape) / processors <= 8:
        return fitted(problem, card, 16, 128, swapped=True, warpgroups=1, cluster=1, residents=4)
    tiles, blocks = _tiles(tokens, 64, shape), 1 + (tokens < 64)
    if tiles > (3 if tokens == 16 else 2) * processors:
        return _persistent_for_few(problem, tokens, card)
    # A cluster needs neighbouring processors, so large ones cannot fill the card.
    room = {8: processors, 4: 3 * processors // 2, 2: 2 * processors if shape.width >= 8192 else processors}
    cluster = next((size for size in room if tiles * size <= room[size] and shape.width >= 512 * size), 1)
    residents = max(ceil_div(tiles, processors), 2)
    return fitted(
        problem, card, tokens, 64, swapped=True, warpgroups=1, blocks=blocks, cluster=cluster, residents=residents
    )


def _options(problem: Problem, shape: Shape, card: Card) -> Iterator[Tiled]:
    for tokens, features in BLOCK_TIME:
        tiles, small = _tiles(tokens, features, shape), tokens == 64
        ways = [(size, False) for size in CLUSTER_TIME if tiles * size <= card.processors * (0.85 if size > 2 else 1)]
        if tokens == 256:
            ways = []
        if features == 128 and (tokens < 256 or _takes_largest_tile(problem)):
            ways += [(0, False), (0, True)]
        blocks = 2 if (tokens, features) == (128, 64) and not problem.by_row else 1
        for cluster, stream in ways:
            if cluster < 2 or shape.width >= 512 * cluster:
                yield fitted(
                    problem, card, tokens, features, swapped=small, warpgroups=2 - small, blocks=blocks,
                    cluster=cluster or None, stream=stream, residents=1 + small,
                )  # fmt: skip


def _shared_tiles(settings: Tiled, tiles: int, steps: int, card: Card) -> int:
    """For stream-K: the last wave's, and the wave before that too if those alone would be cut too finely."""
    shared = tiles % card.processors * settings.stream
    if 0 < shared * MOST_SHARERS < card.processors < tiles:
        shared += card.processors
    return shared if shared * steps >= card.processors else 0  # a step for each block


def _microseconds(settings: Tiled, shape: Shape, card: Card) -> float:
    """Leaving out what is the same for all settings."""
    tiles, steps = _tiles(settings.tokens, settings.features, shape), ceil_div(shape.width, 128)
    size, tile_time = settings.tokens * settings.features / 128**2, steps * BLOCK_TIME[settings.heights]
    reading = shape.groups * shape.height * shape.width / BYTES_PER_MICROSECOND
    reading *= 1 + 0.1 / size  # narrow tiles read x more often
    if settings.single_tile:
        return max(tile_time / settings.cluster, reading) + CLUSTER_TIME[settings.cluster] * (1 + size) / 2
    shared = _shared_tiles(settings, tiles, steps, card)
    whole_time = ceil_div(tiles - shared, card.processors) * (tile_time + 0.3 * size)
    shared_time = shared / card.processors * steps * sum(settings.block_bytes) / UNSHARED_BYTES_PER_MICROSECOND
    handovers = (5 + card.processors / shared) * HANDOVER_TIME if shared else 0
    return max(whole_time + shared_time, reading) + size * (handovers + 0.3)


def _token_tiles(tokens: int, problem: Problem, shape: Shape) -> int:
    """At most."""
    if problem.formats.packed:
        return shape.rows if problem.owned else packed_tiles(shape.rows, shape.groups, tokens)
    return shape.groups * ceil_div(shape.rows, tokens)


def few_rows_grid(settings: FewRows, problem: Problem, shape: Shape, card: Card) -> tuple[int, int]:
    rows = settings.tokens * _token_tiles(settings.tokens, problem, shape)
    return common.few_rows_grid(settings, rows, _as_product(problem, shape), card)


def _spare_processors(shape: Shape, card: Card) -> int:
    """That a ragged product leaves to the kernel which quantises a weight of its result's size, to end together."""
    steps = shape.width / 128 / shape.groups + 1  # the last stands for storing the tile
    share = QUANTIZING_TIME / (QUANTIZING_TIME + steps * RAGGED_BLOCK_TIME)
    return int(card.processors * min(share, 0.25))


def tiled_grid(settings: Tiled, shape: Shape, card: Card, makes_room: bool = False) -> tuple[int, Work]:
    """The clusters to launch, and their work. If it `makes_room`, the next kernel runs beside it from the start."""
    token_tiles = _token_tiles(settings.dealt[0], settings, shape)
    weight_tiles, steps = ceil_div(shape.height, settings.dealt[1]), ceil_div(shape.width, 128 * settings.blocks)
    tiles, slots = token_tiles * weight_tiles, card.processors * settings.residents
    slots -= _spare_processors(shape, card) if makes_room else 0
    lead = 3 if settings.residents > 1 else steps  # any earlier, the next kernel's loads would delay this one's
    shared = _shared_tiles(settings, tiles, steps, card)
    clusters = tiles if settings.single_tile else slots if shared or settings.counted else min(tiles, slots)
    return clusters, Work(
        token_tiles=token_tiles,
        weight_tiles=weight_tiles,
        band=BAND_TOKENS // settings.dealt[0],
        tile_tokens=max(settings.heights),  # stream-K passes on whole tiles
        loaded_tokens=0,
        last_strip=0,
        steps=1 if settings.ragged else steps,  # at least
        shared_tiles=shared,
        lead=-1 if makes_room else lead,
    )
