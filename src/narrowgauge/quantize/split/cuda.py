"""`split_quantize` on an NVIDIA GPU."""

from array import array
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...device.arguments import Groups, View
from ...device.describe import view
from ...device.upload import Table
from ...formats.fp8_format import BLOCK, LARGEST
from ...formats.split_tensor import Layout, SplitTensor
from ...formats.splits import count_code
from ...runtime import card as cards
from ...runtime.binding import Bound, address, integer, real
from ...runtime.sizes import ceil_div
from ...runtime.strides import is_aligned
from .kernel import Copy, split
from .reference import Options

NAMES = "x", "counts", "largest", "rowwise", "columnwise", "table"


@dataclass(frozen=True)
class Settings:
    packed: bool
    separate: bool  # whether each expert's rows are a tensor of their own
    short_counts: bool  # whether the listed ones have 16 bits
    tiles: bool  # whether blocks are 128 x 128
    aligned: bool
    largest: float
    power_of_two: bool
    overlap: bool
    beside: bool
    registers: int
    vector: int = 16  # neighbouring values in a thread
    warps: int = 8
    shared_bytes = 0


def serves(x: torch.Tensor) -> bool:
    return cards.card(x.device.index).converts_fp8


def _copy(name: str, layout: Layout, options: Options) -> Any:
    if not getattr(options, name):
        return ()
    data, scales, counts = layout.sections(name == "columnwise")
    blanks = [torch.empty_strided(s.shape, s.strides, dtype=s.dtype, device="meta") for s in (data, scales)]
    return Copy(
        view(name, blanks[0], True),
        view(name, blanks[1], offset=scales.offset),
        address(name, counts.dtype, offset=counts.offset),
    )


class Split(cards.OnDevice):
    """It is called with x, the counts as a tensor and the counts as a list. `separate` tensors come as a list too."""

    def __init__(
        self, x: torch.Tensor, counts: torch.Tensor | None, listed: bool, layout: Layout, options: Options, device: int,
        separate: bool = False,
    ) -> None:  # fmt: skip
        self._device, self._layout, self._separate = device, layout, separate
        self._sizes = [(layout.nbytes(columnwise),) if options[columnwise] else None for columnwise in (False, True)]
        (rows, width), experts, source = x.shape[-2:], layout.experts, x[None] if layout.packed else x
        short = listed and count_code(x.shape) == "H"
        self._count_bytes = 8 * ceil_div(experts, 4 if short else 2)
        self._table = Table(self._count_bytes + 8 * experts * separate) if listed else None
        aligned = is_aligned(source) and width % 8 == 0
        settings = Settings(
            packed=layout.packed,
            separate=separate,
            short_counts=short,
            tiles=layout.block == (BLOCK, BLOCK),
            aligned=aligned,
            largest=LARGEST[layout.dtype],
            power_of_two=bool(options.power_of_two),
            overlap=cards.card(device).overlaps_launches,
            beside=options.beside,
            registers=80 if aligned and x.itemsize == 2 and options.power_of_two and not separate else 128,
        )
        # Finding a tile's expert takes long among many, so blocks then take several tiles.
        span = BLOCK * (min(ceil_div(experts, 64), 8) if listed or counts is not None else 1)
        arguments = (
            self._table.arguments if self._table else (),
            view("x", source, aligned),
            Groups(view("counts", counts), integer(experts), integer(rows)),
            integer(width, 8 if aligned else 1),
            integer(span, BLOCK),
            real(options.amax_floor),
            View(address("largest", torch.float32), (integer(1),)) if layout.block[0] is None else (),
        )
        copies = _copy("rowwise", layout, options), _copy("columnwise", layout, options)
        blocks = len(source) * layout.tiles * ceil_div(width, span)
        self._bound = Bound(split, device, (*arguments, *copies), settings, blocks, NAMES)
        self._measure = None
        if layout.block[0] is None:
            settings = replace(settings, largest=0.0, power_of_two=False)
            self._measure = Bound(split, device, (*arguments, (), ()), settings, blocks, NAMES)

    def _run(self, x: Any, counts: torch.Tensor | None, listed: Any) -> SplitTensor:
        stream, largest = cards.current_stream(self._device), None
        memory = [size and cards.allocate(size, (1,), torch.uint8) for size in self._sizes]
        words, table = (), None
        if self._table and listed is not None:
            packed = listed.tobytes()
            if self._separate:
                packed = packed.ljust(self._count_bytes) + array("Q", [tensor.data_ptr() for tensor in x]).tobytes()
            words, table = self._table.send(packed, self._device)
        x = x[0] if self._separate else x
        if self._measure:
            largest = cards.allocate((self._layout.experts,), (1,), torch.float32).zero_()
            self._measure(stream, (x, counts, largest, None, None, table), words)
        self._bound(stream, (x, counts, largest, *memory, table), words)
        return SplitTensor(self._layout, memory, listed)
