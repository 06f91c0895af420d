"""`merge_attention` on an NVIDIA GPU."""

import math

import torch

from ..device.describe import view
from ..runtime import card as cards
from ..runtime.binding import Bound, address, integer, real
from ..runtime.sizes import ceil_div
from ..runtime.strides import dense_size, is_aligned
from . import config
from .kernels.merge import merge


def _parts_first(tensor: torch.Tensor, leading: int, dim: int) -> torch.Tensor:
    """From `leading` axes with the parts at `dim`, leaving at least one other."""
    moved = tensor.movedim(dim, 0)
    return moved.unsqueeze(1) if leading == 1 else moved


class Merge(cards.OnDevice):
    def __init__(self, outs: torch.Tensor, stats: torch.Tensor, dim: int, base: float, scale: float) -> None:
        self._device = outs.device.index
        shape = [size for axis, size in enumerate(outs.shape) if axis != dim % outs.ndim]
        self._out_size, self._lse_size = dense_size(shape), dense_size(shape[:-1])
        values, logs = (_parts_first(t, outs.ndim - 1, dim % outs.ndim) for t in (outs, stats))

        (parts, _, *row_sizes, width), rows, card = values.shape, math.prod(shape[:-1]), cards.card(self._device)
        aligned = is_aligned(values) and width % 8 == 0
        settings = config.merge(rows, parts, width, aligned, card)
        arguments = (
            view("outs", values, aligned),
            view("stats", logs),
            address("out", outs.dtype, True),
            address("lse", torch.float32),
            (integer(parts), integer(rows), integer(width, 8 if aligned else 1), tuple(map(integer, row_sizes))),
            real(math.log2(base)),
            real(scale),
            integer(4 * card.processors),
        )
        blocks = ceil_div(rows, settings.rows) * ceil_div(width, settings.channels)
        self._bound = Bound(merge, self._device, arguments, settings, blocks, ("outs", "stats", "out", "lse"))

    def _run(self, outs: torch.Tensor, stats: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = cards.allocate(*self._out_size, outs.dtype), cards.allocate(*self._lse_size, torch.float32)
        self._bound(cards.current_stream(self._device), (outs, stats, out, lse))
        return out, lse
