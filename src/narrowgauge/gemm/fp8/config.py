"""Launch settings for FP8 weights, as pure functions of the shapes and the card."""

from dataclasses import fields, replace
from typing import Any

from ...device.arguments import Work
from ...runtime.card import RESERVED_BYTES, Card
from ...runtime.sizes import ceil_div
from .. import config as common
from ..settings import FewRows, Product
from .settings import Problem, Shape, Tiled

HANDOVER_BYTES = 768  # that Gluon may take to pass arguments to the other warps
LAB: dict = {}


def bucket(problem: Problem, shape: Shape) -> int:
    return common.bucket(ceil_div(shape.rows, shape.groups) if problem.formats.packed else shape.rows)


def _as_product(problem: Problem, shape: Shape) -> Product:
    return Product(shape.height, shape.width, 8, 128, problem.formats.w_slot, False)


def fitted(problem: Problem, card: Card, **chosen: Any) -> Tiled:
    """With as many stages as there is room for."""
    settings = Tiled(**{field.name: getattr(problem, field.name) for field in fields(problem)}, **chosen, stages=16)
    while settings.shared_bytes + HANDOVER_BYTES > card.shared_bytes // settings.residents - RESERVED_BYTES:
        settings = replace(settings, stages=settings.stages - 1)
    return settings


def choose(problem: Problem, shape: Shape, card: Card) -> FewRows | Tiled:
    if "tiled" in LAB:
        return fitted(problem, card, **LAB["tiled"])
    if LAB.get("few") or not card.hopper or (shape.rows <= 8 and shape.groups == 1 and not problem.counted):
        return replace(
            common.few_rows(min(shape.rows, 16), _as_product(problem, shape), card), **LAB.get("few_with", {})
        )
    swapped = shape.rows <= 64 or problem.formats.x_scales is None
    tokens = min(max(shape.rows, 16), 64) if swapped else 128
    warpgroups = 1 if swapped and problem.gated else 2
    return fitted(
        problem,
        card,
        tokens=tokens,
        features=128,
        swapped=swapped,
        warpgroups=warpgroups,
        blocks=1,
        cluster=1,
        single_tile=False,
        stream=False,
        residents=1,
    )


def _token_tiles(tokens: int, problem: Problem, shape: Shape) -> int:
    """At most."""
    if problem.formats.packed:
        return min(shape.rows, (shape.rows + shape.groups * (tokens - 1)) // tokens)
    return shape.groups * ceil_div(shape.rows, tokens)


def few_rows_grid(settings: FewRows, problem: Problem, shape: Shape, card: Card) -> tuple[int, int]:
    rows = settings.tokens * _token_tiles(settings.tokens, problem, shape)
    return common.few_rows_grid(settings, rows, _as_product(problem, shape), card)


def tiled_grid(settings: Tiled, shape: Shape, card: Card) -> tuple[int, Work]:
    token_tiles = _token_tiles(settings.tokens, settings, shape)
    weight_tiles, steps = ceil_div(shape.height, settings.features), ceil_div(shape.width, 128 * settings.blocks)
    tiles, slots = token_tiles * weight_tiles, card.processors * settings.residents
    shared = min(tiles % slots + LAB.get("waves", 0) * slots, tiles) if settings.stream else 0
    shared *= shared * steps >= slots  # a step for each
    clusters = tiles if settings.single_tile else slots if shared or settings.counted else min(tiles, slots)
    return clusters, Work(
        token_tiles=token_tiles,
        weight_tiles=weight_tiles,
        band=LAB.get("band", 2048) // settings.tokens,
        tile_tokens=1 << 20,
        loaded_tokens=0,
        last_strip=0,
        steps=steps,
        shared_tiles=shared,
        lead=LAB.get("lead", 1000),
    )
