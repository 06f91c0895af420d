"""Launch settings for products with experts, whose row counts the host does not know."""

from dataclasses import replace
from functools import lru_cache

from ..device.arguments import Work
from ..runtime.card import RESERVED_BYTES, Card
from ..runtime.sizes import ceil_div
from .config import with_stages
from .settings import FewRows, ManyRows, Product

FEWEST_LISTED_TOKENS = 32  # in a wgmma tile of an expert


def packed_tiles(rows: int, groups: int, tokens: int) -> int:
    """The most tiles of so many tokens that groups can have."""
    return min(rows, (rows + groups * (tokens - 1)) // tokens)


def few_rows_for_experts(mean: int, owned: bool, weight: Product, card: Card) -> FewRows:
    """For a bucket of the experts' mean rows. Blocks are small, so that some load while others find their rows.

    It is never `early`, because later kernels count on the routing being complete when they start.
    """
    tokens, strips = 1 if owned else 4 if mean == 1 else 8 if mean <= 4 else 16, 16 // weight.bits
    # Each warp gets a few steps, or else starting and summing would take longer than those.
    warps = next((warps for warps in (4, 2) if weight.width * weight.bits >= warps * (1024 if owned else 4096)), 1)
    residents = {4: 4, 2: 6, 1: 12}[warps]
    settings = FewRows.of(weight, tokens, strips, warps, 0, residents, card.overlaps_launches)
    stage = warps * settings.stage_bytes
    residents = min(residents, card.shared_bytes // (2 * stage + RESERVED_BYTES))
    room = (card.shared_bytes // residents - RESERVED_BYTES) // stage
    return replace(settings, residents=residents, stages=min(room, ceil_div(weight.width, warps * FewRows.run), 6))


@lru_cache(maxsize=4096)
def choose_for_experts(mean: int, owned: bool, gathers: bool, weight: Product, card: Card) -> FewRows | ManyRows:
    if owned or mean <= 4 or not card.hopper:
        return few_rows_for_experts(mean, owned, weight, card)
    tokens = 256 if mean >= 512 else min(max(mean, FEWEST_LISTED_TOKENS), 128)
    strips, residents = 4 if weight.bits == 8 and tokens <= 64 else 8, 2 if tokens <= 64 else 1
    settings = replace(ManyRows.of(weight, tokens, strips, 1, 1, False, residents), uneven=True, gathers=gathers)
    return with_stages(settings, card)


def experts_grid(settings: ManyRows, token_tiles: int, weight: Product, card: Card) -> tuple[int, Work]:
    """For at most so many `token_tiles`."""
    weight_tiles = ceil_div(weight.strips, settings.strips)
    return min(token_tiles * weight_tiles, card.processors * settings.residents), Work(
        token_tiles=token_tiles,
        weight_tiles=weight_tiles,
        band=1024 // settings.tokens,
        tile_tokens=settings.tokens,
        loaded_tokens=settings.tokens,
        last_strip=max(weight.strips - settings.strips, 0),
        steps=ceil_div(weight.width, settings.step),
        shared_tiles=0,
        lead=min(settings.stages - 2, 10),
    )
