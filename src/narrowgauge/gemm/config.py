"""Launch settings, as pure functions of the shapes and the card.

Whatever is compiled in depends on the row count only through its bucket, the next power of two.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ..formats.fragments import count_strips
from ..runtime.card import Card

LAST_BUCKET = 4096
PORTABLE_ROWS = 64  # without wgmma, the few-rows kernel serves this many
REGISTERS = 65536  # per processor
RESERVED_BYTES = 1024  # of shared memory, which the driver takes from each block


class Product(NamedTuple):
    """What settings need to know of a weight."""

    height: int
    width: int
    bits: int
    group_size: int | None
    group_bytes: int  # of scale and zero, for one row's group

    @property
    def strips(self) -> int:
        return count_strips(self.height)

    def strip_bytes(self, columns: int) -> int:
        return 2 * columns * self.bits + 16 * self.group_bytes * max(columns // (self.group_size or columns), 1)


@dataclass(frozen=True)
class FewRows:
    tokens: int
    strips: int
    warps: int
    stages: int
    residents: int  # blocks that must fit on a processor together
    overlap: bool
    run = 128  # columns that a warp takes in a step

    @property
    def padded_strips(self) -> int:
        return bucket(self.strips)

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
    stages: int = 0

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
    return min(1 << (rows - 1).bit_length(), LAST_BUCKET)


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
    samples = (rows, rows, 3 * rows // 4, 5 * rows // 8)
    return min(
        _many_rows_options(rows, weight, card),
        key=lambda option: sum(_fastest(option, sample, weight, card)[0] for sample in samples),
    )


def _few_rows(tokens: int, weight: Product, card: Card) -> FewRows:
    """One block per processor if that is enough, in half of it, so that the next kernel can load beside it."""

    def fitted(strips: int, warps: int, residents: int) -> FewRows:
        groups = weight.strip_bytes(FewRows.run) - 2 * FewRows.run * weight.bits
        stage = warps * (strips * 2 * FewRows.run * weight.bits + bucket(strips) * groups + 2 * tokens * FewRows.run)
        room, steps = (
            (card.shared_bytes // residents - RESERVED_BYTES) // stage,
            _ceil(weight.width, warps * FewRows.run),
        )
        if room < min(2, steps) and residents > 1:
            return fitted(strips, warps, residents // 2)
        return FewRows(tokens, strips, warps, min(room, steps, 6), residents, card.overlaps_launches)

    strips = _ceil(weight.strips, card.processors)
    if strips > 4:  # several waves, of blocks small enough to end evenly
        return fitted(16 // weight.bits, weight.bits // 2, 4)
    residents = 1 if strips * weight.strip_bytes(weight.width) > 1.5 * card.shared_bytes else 2
    wide = fitted(strips, 8, residents)
    deep_enough = wide.residents == residents and wide.stages >= min(3, _ceil(weight.width, 8 * FewRows.run))
    if deep_enough and weight.width > 1536 and (tokens <= 8 or strips == 1):
        return wide
    return fitted(strips, 4, residents)


def few_rows_grid(settings: FewRows, rows: int, weight: Product, card: Card) -> tuple[int, int]:
    """The blocks, and the step at which they admit the next kernel (at once if negative).

    The next kernel's first loads should fill the gap after this one's last. Any earlier, they only delay them.
    """
    blocks = _ceil(weight.strips, settings.strips) * _ceil(rows, settings.tokens)
    if 2 * blocks > card.processors * max(settings.residents, 2):
        return blocks, -1
    return blocks, _ceil(weight.width, settings.warps * settings.run) - settings.stages - 1


def _many_rows_options(rows: int, weight: Product, card: Card) -> Iterator[ManyRows]:
    widest = min(rows, 256)
    for tokens, strips, teams, cluster, stream, residents in product(
        (widest, widest // 2, widest // 4), (8, 4), (1, 2), (1, 2, 4, 8), (False, True), (2, 1)
    ):
        option = ManyRows(tokens, strips, teams, cluster, stream, residents)
        blocks = _tiles(option, rows, weight) * cluster
        # A cluster needs neighbouring processors, so large ones cannot fill the card.
        most_blocks = card.processors * residents // teams if cluster <= 2 else 0.85 * card.processors
        if (
            tokens < min(rows, 32)
            or (tokens == 256 and strips == 4)
            or (residents == 2 and tokens * strips > 512)  # the sums would not fit in registers
            or (teams == 2 and (strips > 4 or tokens > 64 or cluster > 2))
            or (
                option.single_tile
                and (blocks > max(most_blocks, card.processors * (cluster <= 2)) or rows == LAST_BUCKET)
            )
            or (option.single_tile and weight.width < 128 * max(2 * cluster, cluster * teams))
            or (stream and (option.single_tile or residents == 2 or strips == 4))
        ):
            continue
        transposing = 0 if option.single_tile else 16 * strips * min(tokens, 64)
        room = card.shared_bytes // residents - RESERVED_BYTES - transposing - 1400  # the last is for the barriers
        stages = min(room // _stage_bytes(option, weight), 16) // teams * teams
        if stages >= 3:
            yield replace(option, stages=stages)


def _stage_bytes(settings: ManyRows, weight: Product) -> int:
    return 2 * settings.tokens * settings.step + settings.strips * weight.strip_bytes(settings.step)


def _tiles(settings: ManyRows, rows: int, weight: Product) -> int:
    return _ceil(rows, settings.tokens) * _ceil(weight.strips, settings.strips)


def _soft_max(*times: float) -> float:
    return sum(time**4 for time in times) ** 0.25


def _microseconds(settings: ManyRows, stream: bool, rows: int, weight: Product, card: Card) -> float:
    """A model of the kernel's time. Its constants are fitted to an H100, and serve only to rank settings."""
    blocks = _tiles(settings, rows, weight) * settings.cluster
    waves = blocks / card.processors if stream else _ceil(blocks, card.processors)
    together = settings.residents if blocks > card.processors else 1
    per_128_columns = _soft_max(
        settings.strips / 4 * math.hypot(0.12, 0.0023 * settings.tokens),  # decoding and multiplying
        0.19 / (settings.teams * together),  # one team's latency
        0.86 / ((settings.stages * settings.step / 128 - 1) * together),  # memory latency, over the stages in flight
        6.6e-6 * 256 * (settings.tokens + settings.strips * weight.bits),  # filling a stage from L2
    )
    multiplying = waves * _ceil(weight.width, 128) / settings.cluster * per_128_columns
    reading = 0.31e-6 * weight.height * weight.width * weight.bits / 8
    area = settings.tokens * settings.strips / 1024
    starting = 1.6 - (4.4 / weight.bits if settings.residents == 2 else 0)
    summing = 0.52 * math.log2(settings.cluster) + 1.1 * area * settings.single_tile + (3.0 + 6.3 * area) * stream
    return starting + _soft_max(multiplying, reading) + summing + math.ceil(waves) * (0.76 + 0.23 * area)


def _fastest(settings: ManyRows, rows: int, weight: Product, card: Card) -> tuple[float, int]:
    """The time, and how many tiles to share out by stream-K."""
    whole = _microseconds(settings, False, rows, weight, card), 0
    last_wave = _tiles(settings, rows, weight) % card.processors
    if not settings.stream or last_wave * _ceil(weight.width, settings.step) < card.processors:
        return whole  # stream-K needs a step for every block
    return min(whole, (_microseconds(settings, True, rows, weight, card), last_wave))


def many_rows_grid(settings: ManyRows, rows: int, weight: Product, card: Card) -> tuple[int, tuple[int, ...]]:
    """The clusters to launch, and the values of `schedule.Work`."""
    tiles, shared_tiles = _tiles(settings, rows, weight), _fastest(settings, rows, weight, card)[1]
    slots = card.processors * settings.residents
    clusters = tiles if settings.single_tile else slots if shared_tiles else min(tiles, slots)
    token_tiles = _ceil(rows, settings.tokens)
    band, lead = 1024 // settings.tokens, min(settings.stages - 2, 10)
    return clusters, (token_tiles, tiles // token_tiles, band, _ceil(weight.width, settings.step), shared_tiles, lead)


@dataclass(frozen=True)
class Expanded:
    """A tile of the kernels in `expanded`."""

    tokens: int
    strips: int
    columns: int
    warps: int
    stages: int


DEQUANTIZE = Expanded(0, 2, 128, 4, 1)


def choose_gradient(rows: int, weight: Product, card: Card) -> Expanded:
    """More tokens spread the cost of decoding, as long as the tiles still fill the card."""
    if card.hopper and _ceil(bucket(rows), 256) * _ceil(weight.width, 128) >= 0.75 * card.processors:
        return Expanded(256, 4, 128, 8, 3)
    return Expanded(128, 4, 64, 4, 3)
