"""Launch settings, as pure functions of the shapes and the card.

Whatever is compiled in depends on the row count only through its bucket: the next power of two, and
above 512 rows also the sizes half-way between those.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from ..device.arguments import Work
from ..runtime.card import RESERVED_BYTES, Card
from ..runtime.sizes import ceil_div
from .cost_model import microseconds
from .settings import FewRows, ManyRows, Product

LAST_BUCKET = 4096
PORTABLE_ROWS = 64  # without wgmma, the few-rows kernel serves this many
NORMED_ROWS = 4  # with more, folding a norm into every block costs more than its own launch
IN_FLIGHT_BYTES = 32768  # per processor: about what saturates memory. Far more delays the previous kernel's loads.


def bucket(rows: int) -> int:
    power = min(1 << (rows - 1).bit_length(), LAST_BUCKET)
    return 3 * power // 4 if 512 < rows <= 3 * power // 4 else power


@lru_cache(maxsize=4096)
def choose(rows: int, weight: Product, card: Card) -> FewRows | ManyRows | None:
    """The settings for a bucket of rows, or None to dequantise and call cuBLAS."""
    if not card.hopper:
        return few_rows(min(rows, 16), weight, card) if rows <= PORTABLE_ROWS else None
    # Every few-rows block reads all of x. At 16 rows that outweighs a cluster's exchange unless the weight is small.
    if rows <= 8 or (rows == 16 and weight.width <= 4096 and weight.strips <= 4 * card.processors):
        return few_rows(rows, weight, card)
    span = rows // 2 if rows <= 512 else 1 << (rows - 1).bit_length() - 2
    samples = (rows, rows, rows - span // 2, rows - 3 * span // 4)
    return min(
        _many_rows_options(rows, weight, card),
        key=lambda option: sum(_fastest(option, sample, weight, card)[0] for sample in samples),
    )


def few_rows(tokens: int, weight: Product, card: Card) -> FewRows:
    """One block per processor if that is enough, in half of it, so that the next kernel can load beside it."""

    def fitted(strips: int, warps: int, residents: int) -> FewRows:
        settings = FewRows.of(weight, tokens, strips, warps, 0, residents, card.overlaps_launches)
        room = (card.shared_bytes // residents - RESERVED_BYTES) // (warps * settings.stage_bytes)
        steps = ceil_div(weight.width, warps * FewRows.run)
        if room < min(2, steps) and residents > 1:
            return fitted(strips, warps, residents // 2)
        return replace(settings, stages=min(room, steps, 6))

    strips = ceil_div(weight.strips, card.processors)
    if strips > 4:  # several waves, of blocks small enough to end evenly
        return fitted(16 // weight.bits, weight.bits // 2, 4)
    residents = 1 if strips * weight.strip_bytes() > 1.5 * card.shared_bytes else 2
    chosen = fitted(strips, 8, residents)
    deep_enough = chosen.residents == residents and chosen.stages >= min(3, ceil_div(weight.width, 8 * FewRows.run))
    if not deep_enough or weight.width <= 1536 or (tokens == 16 and strips > 1):
        chosen = fitted(strips, 4, residents)
    if weight.bits == 8 and tokens == 16 and chosen.stages < min(3, ceil_div(weight.width, chosen.warps * FewRows.run)):
        chosen = fitted(strips, 2, residents)  # the largest stages: halve them rather than have only two
    # A block that holds its whole share needs no bandwidth later, so the kernel after it can start loading at once.
    holds_all = chosen.stages * chosen.warps * FewRows.run >= weight.width
    early = holds_all and chosen.stages > 2 and ceil_div(weight.strips, strips) > 0.75 * card.processors
    in_flight = IN_FLIGHT_BYTES // 2 if early else IN_FLIGHT_BYTES * (2 if weight.bits == 4 and tokens < 16 else 1)
    return replace(chosen, early=early, window=max(in_flight // (chosen.warps * strips * chosen.word_bytes), 1))


def few_rows_grid(settings: FewRows, rows: int, weight: Product, card: Card) -> tuple[int, int]:
    """The blocks, and the step at which they admit the next kernel (before the first if negative).

    The next kernel's first loads should fill the gap after this one's last. Any earlier, they only delay them.
    """
    blocks = ceil_div(weight.strips, settings.strips) * ceil_div(rows, settings.tokens)
    if settings.early:  # an empty processor would take two blocks of the next kernel, and make it twice as slow
        return max(blocks, card.processors), -1
    refills = ceil_div(weight.width, settings.warps * settings.run) - settings.stages
    return blocks, refills - 1 if refills and 2 * blocks <= card.processors * max(settings.residents, 2) else -1


def shared_room(settings: ManyRows, card: Card) -> int:
    """The most that Gluon may allocate, beside the static kilobyte of `device.ring`."""
    return card.shared_bytes // settings.residents - RESERVED_BYTES - 1024


def with_stages(settings: ManyRows, card: Card) -> ManyRows:
    transposing = 0 if settings.single_tile else 16 * settings.strips * min(settings.tokens, 64)
    room = shared_room(settings, card) - transposing - 400  # the last is for the barriers
    stages = (room - settings.spare_stages * settings.x_bytes) // (settings.x_bytes + settings.weight_bytes)
    return replace(settings, stages=min(stages, 16) // settings.teams * settings.teams)


def _many_rows_options(rows: int, weight: Product, card: Card) -> Iterator[ManyRows]:
    widest = min(rows, 256)
    for tokens, strips, teams, cluster, stream, residents in product(
        (widest, widest // 2, widest // 4), (8, 4), (1, 2), (1, 2, 4, 8), (False, True), (2, 1)
    ):
        option = ManyRows.of(weight, tokens, strips, teams, cluster, stream, residents)
        if not _suits(option, rows, weight, card):
            continue
        if (option := with_stages(option, card)).stages >= 3:
            yield option


def _suits(option: ManyRows, rows: int, weight: Product, card: Card) -> bool:
    tokens, strips, tiles = option.tokens, option.strips, _tiles(option, rows, weight)
    if tokens < min(rows, 32) or (option.residents == 2 and tokens * strips > 512):  # registers bound the sums
        return False
    if (tokens == 256 or tiles > 2.25 * card.processors) and (strips == 4 or tokens < min(rows, 128)):
        return False  # L2 cannot feed a card full of small tiles
    if not option.single_tile:
        return not option.stream or (option.residents == 1 and strips == 8)
    if option.teams == 2 and (strips > 4 or tokens > 64 or tokens < rows or option.cluster > 2):
        return False  # a second team helps only a small block that has a processor to itself
    # A cluster needs neighbouring processors, so large ones cannot fill the card.
    room = 0.85 if option.cluster > 2 else 1 if option.teams == 2 else option.residents
    enough_steps = weight.width >= 256 * option.cluster
    return (
        tiles * option.cluster <= room * card.processors and enough_steps and not option.stream and rows < LAST_BUCKET
    )


def _tiles(settings: ManyRows, rows: int, weight: Product) -> int:
    return ceil_div(rows, settings.tokens) * ceil_div(weight.strips, settings.strips)


def _fastest(settings: ManyRows, rows: int, weight: Product, card: Card) -> tuple[float, int, int]:
    """The time, how many tiles to cut the tokens into, and how many tiles to share out by stream-K."""
    ways = []
    for tokens in (settings.tokens,) if settings.single_tile else settings.widths:
        token_tiles = ceil_div(rows, tokens)
        ways.append((microseconds(settings, token_tiles, 0, rows, weight, card), token_tiles, 0))
        last_wave = token_tiles * ceil_div(weight.strips, settings.strips) % card.processors
        if settings.stream and last_wave * ceil_div(weight.width, settings.step) >= card.processors:  # a step for each
            ways.append((microseconds(settings, token_tiles, last_wave, rows, weight, card), token_tiles, last_wave))
    return min(ways)


def many_rows_grid(settings: ManyRows, rows: int, weight: Product, card: Card) -> tuple[int, Work]:
    """The clusters to launch, and their work."""
    _, token_tiles, shared_tiles = _fastest(settings, rows, weight, card)
    tiles, slots = token_tiles * ceil_div(weight.strips, settings.strips), card.processors * settings.residents
    clusters = tiles if settings.single_tile else slots if shared_tiles else min(tiles, slots)
    step = settings.height_step
    tile_tokens = ceil_div(rows, token_tiles)
    return clusters, Work(
        token_tiles=token_tiles,
        weight_tiles=tiles // token_tiles,
        band=1024 // settings.tokens,
        tile_tokens=tile_tokens,
        loaded_tokens=max(step * ceil_div(tile_tokens, step), settings.tokens // 2 + step),
        last_strip=max(weight.strips - settings.strips, 0),
        steps=ceil_div(weight.width, settings.step),
        shared_tiles=shared_tiles,
        lead=min(settings.stages - 2, 10),
    )


def gradient_tokens(rows: int, weight: Product, card: Card) -> int:
    """More tokens to a block spread the cost of decoding, as long as the blocks still fill the card."""
    across = ceil_div(weight.width, 128)
    return next((tokens for tokens in (256, 128) if bucket(rows) // tokens * across >= 0.75 * card.processors), 64)
