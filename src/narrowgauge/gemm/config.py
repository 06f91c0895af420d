"""Launch settings, as pure functions of the shapes and the card.

Whatever is compiled in depends on the row count only through its bucket: the next power of two, and
above 512 rows also the sizes half-way between those.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ..device.arguments import Work
from ..formats.fragments import count_strips
from ..runtime.card import Card

LAST_BUCKET = 4096
PORTABLE_ROWS = 64  # without wgmma, the few-rows kernel serves this many
REGISTERS = 65536  # per processor
IN_FLIGHT_BYTES = 32768  # per processor: about what saturates memory. Far more delays the previous kernel's loads.
RESERVED_BYTES = 1024  # of shared memory, which the driver takes from each block


class Product(NamedTuple):
    """What settings need to know of a weight."""

    height: int
    width: int
    bits: int
    group_size: int | None
    scale_bytes: int  # of a group's scale, or 0 per channel
    zero_points: bool

    @property
    def strips(self) -> int:
        return count_strips(self.height)

    def groups(self, columns: int) -> int:
        return max(columns // (self.group_size or columns), 1)

    def strip_bytes(self) -> int:
        return 2 * self.width * self.bits + 16 * (self.scale_bytes + self.zero_points) * self.groups(self.width)


@dataclass(frozen=True)
class FewRows:
    tokens: int
    strips: int
    warps: int
    stages: int
    residents: int  # blocks that must fit on a processor together
    overlap: bool
    groups: int  # in a run
    word_bytes: int  # these three are one strip's, in a run
    scale_bytes: int
    zero_bytes: int
    window: int = 2  # stages in flight while the ring first fills
    early: bool = False  # whether to admit the next kernel even before the previous one has ended
    run = 128  # columns that a warp takes in a step

    @classmethod
    def of(
        cls, weight: Product, tokens: int, strips: int, warps: int, stages: int, residents: int, overlap: bool
    ) -> "FewRows":
        groups = weight.groups(cls.run)
        sizes = 2 * cls.run * weight.bits, 16 * groups * weight.scale_bytes, 16 * groups * weight.zero_points
        return cls(tokens, strips, warps, stages, residents, overlap, groups, *sizes)

    @property
    def scales_offset(self) -> int:
        return self.strips * self.word_bytes

    @property
    def zeros_offset(self) -> int:
        return self.scales_offset + self.strips * self.scale_bytes

    @property
    def x_offset(self) -> int:
        """On a line's boundary, as every stage is: a copy that straddles lines takes twice as long."""
        return 128 * _ceil(self.zeros_offset + self.strips * self.zero_bytes, 128)

    @property
    def stage_bytes(self) -> int:
        """One warp's."""
        return self.x_offset + self.tokens * 2 * self.run

    @property
    def registers(self) -> int:
        return min(REGISTERS // (32 * self.warps * self.residents), 255)


@dataclass(frozen=True)
class ManyRows:
    tokens: int
    strips: int  # and the warps of a team: one each
    teams: int  # which take steps in turn
    cluster: int
    stream: bool  # whether the kernel can do stream-K
    residents: int
    groups: int  # of scales in a stage
    zero_groups: int  # of zeros, padded so that each stage starts on 128 bytes
    weight_bytes: int  # in a stage
    stages: int = 0

    @classmethod
    def of(
        cls, weight: Product, tokens: int, strips: int, teams: int, cluster: int, stream: bool, residents: int
    ) -> "ManyRows":
        settings = cls(tokens, strips, teams, cluster, stream, residents, 0, 0, 0)
        groups = weight.groups(settings.step)
        zero_groups = max(groups, 8 // strips) * weight.zero_points
        weight_bytes = strips * (2 * settings.step * weight.bits + 16 * (groups * weight.scale_bytes + zero_groups))
        return replace(settings, groups=groups, zero_groups=zero_groups, weight_bytes=weight_bytes)

    @property
    def narrow_tokens(self) -> int:
        """Tiles with no more than this many tokens do less multiplying. Smaller ones are bound by decoding."""
        return 3 * self.tokens // 4 if self.tokens >= 128 else self.tokens

    @property
    def height_step(self) -> int:
        """A tile of x is loaded in one of a few heights, from over half of `tokens` up."""
        return max(self.tokens // 16, 4)

    @property
    def step(self) -> int:
        return 64 if self.tokens == 256 else 128

    @property
    def run(self) -> int:
        """Columns decoded at once. Two runs overlap, but ptxas serialises those of a second team."""
        return self.step if self.teams > 1 else self.step // 2

    @property
    def single_tile(self) -> bool:
        return self.cluster * self.teams > 1

    @property
    def registers(self) -> int:
        """The average, before the four loading warps hand theirs over."""
        return min(REGISTERS // (32 * (self.teams * self.strips + 4) * self.residents) // 8 * 8, 168)

    @property
    def team_registers(self) -> int:
        return (3 * self.registers - 24) // 16 * 8


def bucket(rows: int) -> int:
    power = min(1 << (rows - 1).bit_length(), LAST_BUCKET)
    return 3 * power // 4 if 512 < rows <= 3 * power // 4 else power


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(maxsize=4096)
def choose(rows: int, weight: Product, card: Card) -> FewRows | ManyRows | None:
    """The settings for a bucket of rows, or None to dequantise and call cuBLAS."""
    if not card.hopper:
        return _few_rows(min(rows, 16), weight, card) if rows <= PORTABLE_ROWS else None
    # Every few-rows block reads all of x. At 16 rows that outweighs a cluster's exchange unless the weight is small.
    if rows <= 8 or (rows == 16 and weight.width <= 4096 and weight.strips <= 4 * card.processors):
        return _few_rows(rows, weight, card)
    span = rows // 2 if rows <= 512 else 1 << (rows - 1).bit_length() - 2
    samples = (rows, rows, rows - span // 2, rows - 3 * span // 4)
    return min(
        _many_rows_options(rows, weight, card),
        key=lambda option: sum(_fastest(option, sample, weight, card)[0] for sample in samples),
    )


def _few_rows(tokens: int, weight: Product, card: Card) -> FewRows:
    """One block per processor if that is enough, in half of it, so that the next kernel can load beside it."""

    def fitted(strips: int, warps: int, residents: int) -> FewRows:
        settings = FewRows.of(weight, tokens, strips, warps, 0, residents, card.overlaps_launches)
        room = (card.shared_bytes // residents - RESERVED_BYTES) // (warps * settings.stage_bytes)
        steps = _ceil(weight.width, warps * FewRows.run)
        if room < min(2, steps) and residents > 1:
            return fitted(strips, warps, residents // 2)
        return replace(settings, stages=min(room, steps, 6))

    strips = _ceil(weight.strips, card.processors)
    if strips > 4:  # several waves, of blocks small enough to end evenly
        return fitted(16 // weight.bits, weight.bits // 2, 4)
    residents = 1 if strips * weight.strip_bytes() > 1.5 * card.shared_bytes else 2
    chosen = fitted(strips, 8, residents)
    deep_enough = chosen.residents == residents and chosen.stages >= min(3, _ceil(weight.width, 8 * FewRows.run))
    if not deep_enough or weight.width <= 1536 or (tokens == 16 and strips > 1):
        chosen = fitted(strips, 4, residents)
    if weight.bits == 8 and tokens == 16 and chosen.stages < min(3, _ceil(weight.width, chosen.warps * FewRows.run)):
        chosen = fitted(strips, 2, residents)  # the largest stages: halve them rather than have only two
    # A block that holds its whole share needs no bandwidth later, so the kernel after it can start loading at once.
    holds_all = chosen.stages * chosen.warps * FewRows.run >= weight.width
    early = holds_all and chosen.stages > 2 and _ceil(weight.strips, strips) > 0.75 * card.processors
    in_flight = IN_FLIGHT_BYTES // 2 if early else IN_FLIGHT_BYTES * (2 if weight.bits == 4 and tokens < 16 else 1)
    return replace(chosen, early=early, window=max(in_flight // (chosen.warps * strips * chosen.word_bytes), 1))


def few_rows_grid(settings: FewRows, rows: int, weight: Product, card: Card) -> tuple[int, int]:
    """The blocks, and the step at which they admit the next kernel (before the first if negative).

    The next kernel's first loads should fill the gap after this one's last. Any earlier, they only delay them.
    """
    blocks = _ceil(weight.strips, settings.strips) * _ceil(rows, settings.tokens)
    if settings.early:  # an empty processor would take two blocks of the next kernel, and make it twice as slow
        return max(blocks, card.processors), -1
    refills = _ceil(weight.width, settings.warps * settings.run) - settings.stages
    return blocks, refills - 1 if refills and 2 * blocks <= card.processors * max(settings.residents, 2) else -1


def shared_room(settings: ManyRows, card: Card) -> int:
    """The most that Gluon may allocate, beside the static kilobyte of `device.ring`."""
    return card.shared_bytes // settings.residents - RESERVED_BYTES - 1024


def _many_rows_options(rows: int, weight: Product, card: Card) -> Iterator[ManyRows]:
    widest = min(rows, 256)
    for tokens, strips, teams, cluster, stream, residents in product(
        (widest, widest // 2, widest // 4), (8, 4), (1, 2), (1, 2, 4, 8), (False, True), (2, 1)
    ):
        option = ManyRows.of(weight, tokens, strips, teams, cluster, stream, residents)
        if not _suits(option, rows, weight, card):
            continue
        transposing = 0 if option.single_tile else 16 * strips * min(tokens, 64)
        room = shared_room(option, card) - transposing - 400  # the last is for the barriers
        stages = min(room // (2 * tokens * option.step + option.weight_bytes), 16) // teams * teams
        if stages >= 3:
            yield replace(option, stages=stages)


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
    return _ceil(rows, settings.tokens) * _ceil(weight.strips, settings.strips)


def _soft_max(*times: float) -> float:
    return sum(time**4 for time in times) ** 0.25


def _microseconds(settings: ManyRows, stream: bool, token_tiles: int, rows: int, weight: Product, card: Card) -> float:
    """A model of the kernel's time. Its constants are fitted to an H100, and serve only to rank settings."""
    blocks = token_tiles * _ceil(weight.strips, settings.strips) * settings.cluster
    narrow = settings.narrow_tokens < settings.tokens and rows <= token_tiles * settings.narrow_tokens
    tokens = 0.8 * settings.tokens if narrow else settings.tokens  # it takes two instructions
    waves: float = _ceil(blocks, card.processors)
    if stream:  # idle processors were not all waste: they left power for the others
        waves -= 0.75 * (waves - blocks / card.processors)
    together = settings.residents if blocks > card.processors else 1
    per_128_columns = _soft_max(
        settings.strips / 4 * math.hypot(0.12, 0.0023 * tokens),  # decoding and multiplying
        0.19 / (settings.teams * together),  # one team's latency
        0.86 / ((settings.stages * settings.step / 128 - 1) * together),  # memory latency, over the stages in flight
        6.6e-6 * 256 * (tokens + settings.strips * weight.bits),  # filling a stage from L2
    )
    multiplying = waves * _ceil(weight.width, 128) / settings.cluster * per_128_columns
    reading = 0.31e-6 * weight.height * weight.width * weight.bits / 8
    area = settings.tokens * settings.strips / 1024
    starting = 1.6 - (4.4 / weight.bits if settings.residents == 2 else 0)
    summing = 0.52 * math.log2(settings.cluster) + 1.1 * area * settings.single_tile + (3.0 + 6.3 * area) * stream
    return starting + _soft_max(multiplying, reading) + summing + math.ceil(waves) * (0.76 + 0.23 * area)


def _fastest(settings: ManyRows, rows: int, weight: Product, card: Card) -> tuple[float, int, int]:
    """The time, how many tiles to cut the tokens into, and how many tiles to share out by stream-K."""
    ways = []
    for tokens in {settings.tokens, settings.tokens if settings.single_tile else settings.narrow_tokens}:
        token_tiles = _ceil(rows, tokens)
        ways.append((_microseconds(settings, False, token_tiles, rows, weight, card), token_tiles, 0))
        last_wave = token_tiles * _ceil(weight.strips, settings.strips) % card.processors
        if settings.stream and last_wave * _ceil(weight.width, settings.step) >= card.processors:  # a step for each
            ways.append((_microseconds(settings, True, token_tiles, rows, weight, card), token_tiles, last_wave))
    return min(ways)


def many_rows_grid(settings: ManyRows, rows: int, weight: Product, card: Card) -> tuple[int, Work]:
    """The clusters to launch, and their work."""
    _, token_tiles, shared_tiles = _fastest(settings, rows, weight, card)
    tiles, slots = token_tiles * _ceil(weight.strips, settings.strips), card.processors * settings.residents
    clusters = tiles if settings.single_tile else slots if shared_tiles else min(tiles, slots)
    step = settings.height_step
    tile_tokens = _ceil(rows, token_tiles)
    return clusters, Work(
        token_tiles=token_tiles,
        weight_tiles=tiles // token_tiles,
        band=1024 // settings.tokens,
        tile_tokens=tile_tokens,
        loaded_tokens=max(step * _ceil(tile_tokens, step), settings.tokens // 2 + step),
        last_strip=max(weight.strips - settings.strips, 0),
        steps=_ceil(weight.width, settings.step),
        shared_tiles=shared_tiles,
        lead=min(settings.stages - 2, 10),
    )


def gradient_tokens(rows: int, weight: Product, card: Card) -> int:
    """More tokens to a block spread the cost of decoding, as long as the blocks still fill the card."""
    across = _ceil(weight.width, 128)
    return next((tokens for tokens in (256, 128) if bucket(rows) // tokens * across >= 0.75 * card.processors), 64)
