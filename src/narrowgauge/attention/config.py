"""Launch settings for attention, as pure functions of the shapes and the card. No length is among them."""

from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple, TypeVar

from ..runtime.card import RESERVED_BYTES, Card
from ..runtime.sizes import ceil_div, next_power_of_two
from .latent_settings import Combine, Latent
from .settings import Attend, Merge, Problem

SMALL_BATCH = 64  # units, which a warp reads at once
SHORT_BYTES = 320_000  # for each processor: about 13 us of reading
Settings = TypeVar("Settings", bound=Attend)


class Pace(NamedTuple):
    """The blocks, and then the arguments of `kernels.arguments.Grid` after the heads."""

    blocks: int  # those left over from the runs start first, and keep an empty processor from taking two real ones
    runs: int
    depth: int
    lead: int
    early: int


def _scheduling(problem: Problem, units: int, windowed: bool) -> dict[str, Any]:
    # Where a prefix starts under a window depends on lengths that are not read again.
    speculates = problem.overlap and units <= SMALL_BATCH and not (problem.follows or (problem.prefix and windowed))
    return {"chunk": SMALL_BATCH if units <= SMALL_BATCH else 256, "speculates": speculates}


def choose(problem: Problem, queries: int, units: int, heads: int, windowed: bool, card: Card) -> Attend:
    """For units of about so many queries to a KV head. Blocks have four warps, or eight for the most queries."""
    columns = 8 if queries <= 8 or problem.padded == 256 else 16  # registers bound a warp's sums
    # The largest tile halves the reads, but is slow to merge, so it is for tiles that few blocks share.
    plenty = 4 * units * heads * ceil_div(queries, 8 * columns) >= card.processors
    rows = min(next_power_of_two(queries), columns * (8 if plenty else 4))
    team_warps = ceil_div(rows, columns)
    wgmma = card.hopper and problem.itemsize == 2 and columns == 16 and team_warps >= 4
    # A warp copies 8 KiB in a step. With mma.sync, more than 64 tokens' logits would not fit in its registers.
    warp_tokens = min(4096 // (problem.padded * problem.itemsize), 32)
    settings = Attend(
        **asdict(problem),
        teams=max(4 // team_warps, 1),
        team_warps=team_warps,
        columns=columns,
        rows=rows,
        tokens=min(max(warp_tokens * team_warps, 16), 128 if wgmma else 64),
        stages=2 if wgmma else 3,
        residents=2 if team_warps < 8 else 1,
        **_scheduling(problem, units, windowed),
        idle_steps=1,
        wgmma=wgmma,
    )
    if wgmma and settings.residents == 1:  # those warps have time to wait for their pages
        settings = replace(settings, copies_apart=True, relayed=0)
    return _fitted(settings, card)


def _latent_rows(problem: Problem, queries: int, card: Card) -> int:
    """The most in a tile."""
    return 64 if card.hopper and problem.aligned and problem.padded >= 256 and queries > 16 else 16


def latent_heads(problem: Problem, queries: int, card: Card) -> int:
    """MLA's one KV head counts as several, each with a tile of the queries, so that tiles read a page at one time."""
    tiles = min(ceil_div(queries, _latent_rows(problem, queries, card)), 8)
    return max(heads for heads in range(1, tiles + 1) if problem.group % heads == 0)


def choose_latent(problem: Problem, queries: int, units: int, windowed: bool, bf16: bool, card: Card) -> Latent:
    """A warp's registers hold the sums of 8 queries. Parts in fp16 are still eight times finer than a bf16 result."""
    rows = min(max(next_power_of_two(queries), 8), _latent_rows(problem, queries, card))
    wgmma = rows > 16
    team_warps = 8 if wgmma else rows // 8
    settings = Latent(
        **asdict(replace(problem, relayed=0) if wgmma else problem),
        teams=max(4 // team_warps, 1),
        team_warps=team_warps,
        columns=16 if wgmma else 8,
        rows=rows,
        tokens=64 if wgmma else 16,
        stages=2 if wgmma else 3,
        residents=1 if wgmma else 2,
        **_scheduling(problem, units, windowed),
        idle_steps=3 if wgmma else 2,
        wgmma=wgmma,
        copies_apart=wgmma,
        half_parts=bf16,
    )
    return _fitted(settings, card)


def combine(settings: Latent, blocks: int) -> Combine:
    shared = {field.name: getattr(settings, field.name) for field in fields(Combine) if field.name != "notes"}
    return Combine(**shared, notes=max(next_power_of_two(blocks), 32))


def combine_blocks(settings: Latent, card: Card) -> int:
    return card.processors * min(settings.rows // 8, 4)


def _fitted(settings: Settings, card: Card) -> Settings:
    while settings.shared_bytes > card.shared_bytes // settings.residents - RESERVED_BYTES:
        settings = _smaller(settings)
    return settings


def _smaller(settings: Settings) -> Settings:
    if settings.stages > 2:
        return replace(settings, stages=2)
    if settings.residents > 1:
        return replace(settings, residents=1, stages=3)
    if settings.teams > 1:
        return replace(settings, teams=settings.teams // 2)
    if settings.warp_tokens > 4 and settings.tokens > 16:
        return replace(settings, tokens=settings.tokens // 2)
    return replace(settings, team_warps=settings.team_warps // 2, rows=settings.rows // 2)


def pace(settings: Attend, heads: int, most_tokens: int, card: Card) -> Pace:
    """A short call takes one block to a processor, so that it has few parts to merge and the next call has room.

    Otherwise a second block covers the first one's starts and ends, and each needs less in flight.
    """
    channels = settings.dim + (settings.tail or settings.dim)
    short = most_tokens * heads * channels * settings.itemsize <= SHORT_BYTES * card.processors
    blocks = card.processors * (1 if short else settings.residents)
    depth = settings.stages if blocks == card.processors else 2
    if settings.wgmma and not settings.copies_apart:
        depth = 1
    return Pace(max(blocks, heads), max(blocks // heads, 1), depth, lead=4, early=1)


def merge(rows: int, parts: int, width: int, aligned: bool, card: Card) -> Merge:
    """Warps share the parts only when the rows cannot fill the card."""
    channels = min(max(next_power_of_two(width), 16), 256)
    part_warps = Merge.warps if parts > 8 and rows * width < 4096 * card.processors else 1
    together = min(max(next_power_of_two(parts), 2), 8) * part_warps
    return Merge(together, part_warps, channels, aligned, card.overlaps_launches, once=parts <= together)
