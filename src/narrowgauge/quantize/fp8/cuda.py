"""`quantize_fp8` on an NVIDIA GPU."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from ...device.describe import view
from ...formats import fp8_format
from ...formats.fp8_format import BLOCK, LARGEST, Block
from ...runtime import card as cards
from ...runtime.binding import Bound, integer
from ...runtime.plans import Plan
from ...runtime.sizes import ceil_div, next_power_of_two
from ...runtime.strides import is_aligned
from . import reference
from .kernel import measure, quantize

NAMES = "x", "data", "scales", "largest"


@dataclass(frozen=True)
class Settings:
    rows: int  # these two are a tile's
    columns: int
    warps: int
    vector: int  # neighbouring values in a thread
    scale_rows: int  # of a tile, which share a scale
    sweeps: bool  # whether a block of the grid takes whole rows, a tile at a time
    aligned: bool
    largest: float
    power_of_two: bool
    overlap: bool
    registers = 128  # so that two of the largest blocks share a processor
    shared_bytes = 0


def _tile(rows: int, columns: int, block: Block, card: cards.Card) -> tuple[int, int, int, int]:
    """Rows, columns, warps and a thread's neighbours. It has 32 or 64 values, unless that leaves the card idle."""
    if block == (BLOCK, BLOCK):
        return BLOCK, BLOCK, 8, 8
    if block == (1, None):
        return 1, min(max(next_power_of_two(columns), 1024), 8192), 4, 8
    blocks = next_power_of_two(rows) * ceil_div(columns, BLOCK)  # so that a bucket of rows has one kernel
    return (32, BLOCK, 4, 32) if blocks > 64 * card.processors else (8, BLOCK, 4, 8)


def plan(x: torch.Tensor, block: Block, dtype: torch.dtype, power_of_two: bool, device: int) -> Plan:
    if not cards.card(device).converts_fp8:
        return partial(reference.quantize, block=block, dtype=dtype, power_of_two=power_of_two)
    return Quantize(x, block, dtype, power_of_two, device)


def _as_matrices(tensor: torch.Tensor) -> torch.Tensor | None:
    try:
        return tensor.view(-1, *tensor.shape[-2:])
    except RuntimeError:
        return None


class Quantize(cards.OnDevice):
    def __init__(self, x: torch.Tensor, block: Block, dtype: torch.dtype, power_of_two: bool, device: int) -> None:
        self._device, card, shape = device, cards.card(device), fp8_format.scales_shape(x.shape, block)
        self._data = tuple(x.shape), fp8_format.data_strides(x.shape), dtype
        self._scales = shape, fp8_format.scale_strides(shape, block), torch.float32
        self._copies = _as_matrices(x) is None
        # The blocks that no tile spans are measured by a pass of their own.
        self._measures = block not in ((1, BLOCK), (BLOCK, BLOCK), (1, None))
        source, data, scales = (
            tensor.view(-1, *tensor.shape[-2:])
            for tensor in (torch.empty(x.shape, dtype=x.dtype, device="meta") if self._copies else x, *self._blanks())
        )
        matrices, rows, columns = source.shape
        aligned = is_aligned(source) and columns % 8 == 0
        height, width, warps, vector = _tile(matrices * rows, columns, block, card)
        sweeps, scale_rows = block == (1, None) and columns > width, BLOCK if block == (BLOCK, BLOCK) else 1
        settings = Settings(
            height,
            width,
            warps,
            vector,
            scale_rows,
            sweeps,
            aligned,
            LARGEST[dtype],
            bool(power_of_two),
            card.overlaps_launches,
        )
        arguments = (
            view("x", source, aligned),
            view("data", data, True),
            view("scales", scales),
            view("largest", scales if self._measures else None),
            (integer(rows), integer(columns, 8 if aligned else 1)),
            tuple(integer(30 if size is None else size.bit_length() - 1) for size in block),
        )
        blocks = matrices * ceil_div(rows, height) * (1 if sweeps else ceil_div(columns, width))
        self._bound = Bound(quantize, self._device, arguments, settings, blocks, NAMES)
        if self._measures:
            wide = replace(settings, rows=BLOCK, warps=8, vector=8, largest=0.0, power_of_two=False)
            blocks = matrices * ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK)
            self._measure = Bound(measure, self._device, (arguments[0], *arguments[3:]), wide, blocks, NAMES)

    def _blanks(self) -> list[torch.Tensor]:
        return [torch.empty_strided(*size[:2], dtype=size[2], device="meta") for size in (self._data, self._scales)]

    def _run(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._copies:
            x = x.detach().contiguous()
        data, scales = cards.allocate(*self._data), cards.allocate(*self._scales)
        stream, largest = cards.current_stream(self._device), None
        if self._measures:
            largest = cards.allocate(*self._scales).zero_()
            self._measure(stream, (x, None, None, largest))
        self._bound(stream, (x, data, scales, largest))
        return data, scales
