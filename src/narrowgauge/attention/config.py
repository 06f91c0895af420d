"""Launch settings for attention, as pure functions of the shapes and the card. No length is among them."""

from dataclasses import asdict, replace
from typing import NamedTuple

from ..runtime.card import RESERVED_BYTES, Card
from ..runtime.sizes import ceil_div, next_power_of_two
from .settings import Attend, Merge, Problem


class Pace(NamedTuple):
    """The arguments of `kernels.arguments.Grid` after the heads."""

    runs: int
    lead: int
    hinted: int


def choose(problem: Problem, queries: int, units: int, card: Card) -> Attend:
    """For units of about so many queries to a KV head."""
    columns = 8 if queries <= 8 or problem.padded == 256 else 16
    rows = min(next_power_of_two(queries), 8 * columns)
    team_warps = ceil_div(rows, columns)
    teams = max(4 // team_warps, 1)
    head_bytes = problem.padded * problem.itemsize
    tokens = min(max(4096 * team_warps // head_bytes, 16), 32 * team_warps, 64)
    chunk = 64 if units <= 64 else 256
    settings = Attend(
        **asdict(problem), teams=teams, team_warps=team_warps, columns=columns, rows=rows, tokens=tokens, stages=3,
        residents=2 if team_warps < 8 else 1, chunk=chunk,
        speculates=problem.overlap and not problem.prefix and units <= 64, idle_steps=1,
    )  # fmt: skip
    while settings.shared_bytes > card.shared_bytes // settings.residents - RESERVED_BYTES:
        if settings.stages > 2:
            settings = replace(settings, stages=settings.stages - 1)
        elif settings.residents > 1:
            settings = replace(settings, residents=1, stages=3)
        elif settings.teams > 1:
            settings = replace(settings, teams=settings.teams // 2)
        else:
            settings = replace(settings, tokens=settings.tokens // 2)
    return settings


def pace(settings: Attend, heads: int, units: int, capacity: int, card: Card) -> Pace:
    return Pace(max(card.processors // heads, 1), 4, 2)


def merge(rows: int, parts: int, width: int, aligned: bool, card: Card) -> Merge:
    """Warps share the parts only when the rows cannot fill the card."""
    channels = min(max(next_power_of_two(width), 16), 256)
    part_warps = Merge.warps if parts > 8 and rows * width < 4096 * card.processors else 1
    return Merge(
        min(max(next_power_of_two(parts), 2), 8) * part_warps, part_warps, channels, aligned, card.overlaps_launches
    )
