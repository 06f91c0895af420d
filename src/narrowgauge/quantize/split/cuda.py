"""`split_quantize` on an NVIDIA GPU."""

from dataclasses import dataclass, replace
from struct import Struct
from typing import Any

import torch

from ...device.arguments import Groups, View
from ...device.describe import view
from ...device.upload import Table
from ...formats.fp8_format import BLOCK, LARGEST
from ...formats.split_tensor import Layout, SplitTensor
from ...runtime import card as cards
from ...runtime.binding import Bound, address, integer, real
from ...runtime.sizes import ceil_div
from ...runtime.strides import is_aligned
from .kernel import Copy, split
from .reference import Options

NAMES = "x", "counts", "largest", "rowwise", "columnwise", "table"
LAB: dict = {}


@dataclass(frozen=True)
class Settings:
    packed: bool
    separate: bool  # whether each expert's rows are a tensor of their own
    tiles: bool  # whether blocks are 128 x 128
    aligned: bool
    largest: float
    power_of_two: bool
    overlap: bool
    registers: int
    band: int = 1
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
        self._table = Table(Struct(f"{experts}i" + f"{experts}Q" * separate)) if listed else None
        aligned = is_aligned(source) and width % 8 == 0
        settings = Settings(
            packed=layout.packed,
            separate=separate,
            tiles=layout.block == (BLOCK, BLOCK),
            aligned=aligned,
            largest=LARGEST[layout.dtype],
            power_of_two=bool(options.power_of_two),
            overlap=cards.card(device).overlaps_launches,
            registers=80 if aligned and x.itemsize == 2 and options.power_of_two else 128,
        )
        settings = replace(settings, **LAB)
        arguments = (
            self._table.arguments if self._table else (),
            view("x", source, aligned),
            Groups(view("counts", counts), integer(experts), integer(rows)),
            integer(width, 8 if aligned else 1),
            real(options.amax_floor),
            View(address("largest", torch.float32), (integer(1),)) if layout.block[0] is None else (),
        )
        copies = _copy("rowwise", layout, options), _copy("columnwise", layout, options)
        blocks = ceil_div(len(source) * layout.tiles, settings.band) * settings.band * ceil_div(width, BLOCK)
        self._bound = Bound(split, device, (*arguments, *copies), settings, blocks, NAMES)
        self._measure = None
        if layout.block[0] is None:
            settings = replace(settings, largest=0.0, power_of_two=False)
            self._measure = Bound(split, device, (*arguments, (), ()), settings, blocks, NAMES)

    def _run(self, x: Any, counts: torch.Tensor | None, listed: list[int] | None) -> SplitTensor:
        stream, largest = cards.current_stream(self._device), None
        memory = [size and cards.allocate(size, (1,), torch.uint8) for size in self._sizes]
        words, table = (), None
        if self._table and listed is not None:
            values = listed + [tensor.data_ptr() for tensor in x] if self._separate else listed
            words, table = self._table.send(values, self._device)
        x = x[0] if self._separate else x
        if self._measure:
            largest = cards.allocate((self._layout.experts,), (1,), torch.float32).zero_()
            self._measure(stream, (x, counts, largest, None, None, table), words)
        self._bound(stream, (x, counts, largest, *memory, table), words)
        return SplitTensor(self._layout, memory, listed)
