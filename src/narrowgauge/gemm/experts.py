"""The product of routed rows with integer experts, on an NVIDIA GPU."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch

from ..device.arguments import Matrix, Target, Work
from ..device.epilogue import Finish
from ..formats.fragments import CHUNK_WORDS, half_height
from ..formats.int_weight import IntWeight
from ..runtime import card as cards
from ..runtime.binding import Bound, Number, TileMap, address, integer
from ..runtime.launch import Scalar
from ..runtime.scratch import Scratch
from ..runtime.sizes import ceil_div
from . import config, launches
from .few_rows_int import few_rows_of_experts
from .many_rows import many_rows
from .routed import Routed
from .settings import FewRows
from .tiles import Experts, list_tiles

NAMES = "x", "words", "scales", "zeros", "counts", "tiles", "out"


@dataclass(frozen=True)
class Listing:
    warps = 1
    registers = None
    shared_bytes = 0


def _matrix(name: str, dtype: torch.dtype, size: tuple[int, int, int], multiple: int) -> Matrix:
    stride, height, width = size
    return Matrix(
        address(name, dtype, True), Number(Scalar("i64", multiple), stride), integer(height), integer(width, multiple)
    )


class ExpertProduct:
    """x is a dense matrix of the weight's stored columns, with zeros up to a multiple of 8."""

    def __init__(
        self, dtype: torch.dtype, weight: IntWeight, routed: Routed, activation: str | None, gated: bool
    ) -> None:
        device, height = weight.device.index, weight.shape[1]
        source, product = launches.describe(weight, dtype, cards.card(device))
        mean = config.bucket(ceil_div(routed.slots, routed.experts))
        if config.LAB.get("copy") and not routed.share:
            routed = routed._replace(share=1, ids=None)
            plain = True
        else:
            plain = False
        settings = config.choose_for_experts(mean, routed.ids is not None, routed.share > 0, product, source.card)
        width, multiple = height // 2 if gated else height, 8 if height % 16 == 0 else 1
        self._device, self._result = device, ((routed.slots, width), (width, 1), dtype)
        out = address("out", dtype, multiple > 1), Number(Scalar("i64", multiple), width)
        sizes = integer(half_height(height), multiple), integer(height, multiple)
        target = Target(*out, *out, *out, address("scales", source.scales, True), *sizes)
        finish = Finish(weight.group_size is None, None, activation, gated, None, None)
        words, groups = launches.plane_sizes(product)
        columns = launches.whole_vectors(product.width)
        x = _matrix("x", dtype, (columns, routed.slots, columns), 8)
        tiles = routed.slots if routed.ids else config.packed_tiles(routed.slots, routed.experts, settings.tokens)
        self.tile_tokens = None if isinstance(settings, FewRows) else settings.tokens
        arguments: tuple[Any, ...]
        if isinstance(settings, FewRows):
            blocks, admit_step = config.few_rows_grid(settings, tiles * settings.tokens, product, source.card)
            planes = (
                _matrix("words", torch.int32, words, CHUNK_WORDS),
                _matrix("scales", source.scales, groups, 16),
                _matrix("zeros", torch.uint8, groups, 16),
            )
            arguments = x, routed.gather, *planes, routed.groups, integer(admit_step), target
            constants = replace(source.decoder, small_scales=False), finish
            self._bound = Bound(few_rows_of_experts, device, arguments, settings, blocks, NAMES, None, constants)
            return

        listed, self._tiles = address("tiles", torch.int32), (1 + 3 * tiles,)
        self._list = Bound(
            list_tiles, device, (routed.groups, integer(settings.tokens), listed), Listing(), tiles, NAMES
        )
        x_tiles, plane_tiles = launches.many_rows_tiles(source, settings)
        tiled = compress(zip(NAMES[1:4], (words, groups, groups), strict=True), launches.tiled_planes(source))
        maps = tuple(
            TileMap(kind, name, index, (size[0], routed.experts * size[1], size[2]))
            for index, (kind, (name, size)) in enumerate(zip(plane_tiles, tiled, strict=True), 1)
        )
        blocks, work = config.experts_grid(settings, tiles, product, source.card)
        x_map = TileMap(x_tiles, "x", 0, (columns, routed.slots // (routed.share or 1), product.width))
        fresh = Number(Scalar(), 1)
        experts = Experts(
            listed,
            integer(product.strips),
            fresh,
            routed.gather._replace(slots=()) if plain else routed.gather,
            x._replace(stride=integer(columns)),
        )
        arguments = x_map, maps, Work._make(map(integer, work)), target, experts
        self._bound = Bound(
            many_rows, device, arguments, settings, blocks, NAMES, Scratch(0, 0), (source.decoder, finish)
        )

    def __call__(self, x: torch.Tensor, weight: IntWeight, counts: torch.Tensor) -> torch.Tensor:
        (words, scales, zeros), stream, tiles = weight.packed, cards.current_stream(self._device), None
        if self.tile_tokens:
            tiles = cards.allocate(self._tiles, (1,), torch.int32)
        tensors = x, words, scales, words if zeros is None else zeros, counts, tiles, cards.allocate(*self._result)
        if self.tile_tokens:
            self._list(stream, tensors)
        self._bound(stream, tensors)
        return tensors[-1]
