"""The product of routed rows with integer experts, on an NVIDIA GPU."""

from dataclasses import dataclass, replace
from itertools import compress

import torch

from ..device.arguments import Matrix, Target, Work
from ..device.describe import routed_gather, routed_groups
from ..device.epilogue import Finish
from ..formats.fragments import CHUNK_WORDS, half_height
from ..formats.int_weight import IntWeight
from ..formats.routed import Routed
from ..runtime import card as cards
from ..runtime.binding import Bound, Number, TileMap, address, integer
from ..runtime.launch import Scalar
from ..runtime.scratch import Scratch
from ..runtime.sizes import ceil_div
from . import config, expert_config, launches
from .few_rows_int import few_rows_of_experts
from .many_rows import many_rows
from .settings import FewRows, ManyRows
from .tiles import Experts, list_tiles

NAMES = "x", "words", "scales", "zeros", "counts", "out"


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


def most_listed(routed: Routed) -> int:
    """The room that a list of tiles may take after the routing."""
    return 1 + 3 * expert_config.packed_tiles(routed.slots, routed.experts, expert_config.FEWEST_LISTED_TOKENS)


class ExpertProduct:
    """x is a dense matrix of the weight's stored columns, with zeros up to a multiple of 8."""

    def __init__(
        self, dtype: torch.dtype, weight: IntWeight, routed: Routed, activation: str | None, gated: bool
    ) -> None:
        self._device, self._routed, height = weight.device.index, routed, weight.shape[1]
        self._source, self._weight = launches.describe(weight, dtype, cards.card(self._device))
        width, multiple = height // 2 if gated else height, 8 if height % 16 == 0 else 1
        self._result = (routed.slots, width), (width, 1), dtype
        out = address("out", dtype, multiple > 1), Number(Scalar("i64", multiple), width)
        sizes = integer(half_height(height), multiple), integer(height, multiple)
        target = Target(*out, *out, *out, address("scales", self._source.scales, True), *sizes)
        finish = Finish(weight.group_size is None, None, activation, gated, None, None)
        columns = launches.whole_vectors(self._weight.width)
        x = _matrix("x", dtype, (columns, routed.rows_of_x, columns), 8)
        mean, owned = config.bucket(ceil_div(routed.slots, routed.experts)), routed.ids is not None
        settings = expert_config.choose_for_experts(mean, owned, routed.share > 0, self._weight, self._source.card)
        tiles = routed.slots if owned else expert_config.packed_tiles(routed.slots, routed.experts, settings.tokens)
        if isinstance(settings, FewRows):
            self.listed, self._launches = None, self._few_rows(settings, tiles, x, target, finish)
        else:
            self.listed, self._launches = settings.tokens, self._many_rows(settings, tiles, x, target, finish)

    def _few_rows(self, settings: FewRows, tiles: int, x: Matrix, target: Target, finish: Finish) -> list[Bound]:
        source, (words, groups) = self._source, launches.plane_sizes(self._weight)
        blocks, admit_step = config.few_rows_grid(settings, tiles * settings.tokens, self._weight, source.card)
        planes = (
            _matrix("words", torch.int32, words, CHUNK_WORDS),
            _matrix("scales", source.scales, groups, 16),
            _matrix("zeros", torch.uint8, groups, 16),
        )
        arguments = x, routed_gather(self._routed), *planes, routed_groups(self._routed), integer(admit_step), target
        constants = replace(source.decoder, small_scales=False), finish
        return [Bound(few_rows_of_experts, self._device, arguments, settings, blocks, NAMES, None, constants)]

    def _many_rows(self, settings: ManyRows, tiles: int, x: Matrix, target: Target, finish: Finish) -> list[Bound]:
        """With the launch that lists the tiles first, unless the previous product has done so."""
        source, routed, weight = self._source, self._routed, self._weight
        (x_tiles, plane_tiles), (words, groups) = (
            launches.many_rows_tiles(source, settings),
            launches.plane_sizes(weight),
        )
        tiled = compress(zip(NAMES[1:4], (words, groups, groups), strict=True), launches.tiled_planes(source))
        maps = tuple(
            TileMap(kind, name, index, (size[0], routed.experts * size[1], size[2]))
            for index, (kind, (name, size)) in enumerate(zip(plane_tiles, tiled, strict=True), 1)
        )
        x_map = TileMap(x_tiles, "x", 0, (x.stride.value, routed.rows_of_x, weight.width))
        listed, lists = address("counts", torch.int32, offset=routed.offset(3)), routed.listed != settings.tokens
        experts = Experts(listed, integer(weight.strips), integer(int(lists)), routed_gather(routed), x)
        blocks, work = expert_config.experts_grid(settings, tiles, weight, source.card)
        arguments, constants = (x_map, maps, Work._make(map(integer, work)), target, experts), (source.decoder, finish)
        product = Bound(many_rows, self._device, arguments, settings, blocks, NAMES, Scratch(0, 0), constants)
        if not lists:
            return [product]
        listing = routed_groups(routed), integer(settings.tokens), listed
        return [Bound(list_tiles, self._device, listing, Listing(), tiles, NAMES), product]

    def __call__(self, x: torch.Tensor, weight: IntWeight, counts: torch.Tensor) -> torch.Tensor:
        (words, scales, zeros), stream = weight.packed, cards.current_stream(self._device)
        tensors = x, words, scales, words if zeros is None else zeros, counts, cards.allocate(*self._result)
        for launch in self._launches:
            launch(stream, tensors)
        return tensors[-1]
