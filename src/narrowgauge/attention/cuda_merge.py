"""`merge_attention` on an NVIDIA GPU."""

import math

import torch

from ..runtime import card as cards
from ..runtime.binding import Bound, address, integer, real
from ..runtime.sizes import ceil_div
from . import binding, config
from .kernels.merge import merge


def _three_axes_first(tensor: torch.Tensor, leading: int, dim: int) -> torch.Tensor:
    """[outer, middle, inner, part, ...], from `leading` axes with the parts at `dim`. It copies only if it must."""
    moved = tensor.movedim(dim, leading - 1)
    middle, inner = (1, 1, *moved.shape[: leading - 1])[-2:]
    return moved.reshape(moved.shape[: max(leading - 3, 0)].numel(), middle, inner, *moved.shape[leading - 1 :])


class Merge(binding.OnDevice):
    def __init__(self, outs: torch.Tensor, stats: torch.Tensor, dim: int, base: float, scale: float) -> None:
        self._device, self._axes = outs.device.index, (outs.ndim - 1, dim % outs.ndim)
        shape = [size for axis, size in enumerate(outs.shape) if axis != dim % outs.ndim]
        self._out_size, self._lse_size = binding.dense_size(shape), binding.dense_size(shape[:-1])
        values, logs = (_three_axes_first(t, *self._axes) for t in (outs, stats))
        self._copies = (values.data_ptr(), logs.data_ptr()) != (outs.data_ptr(), stats.data_ptr())

        (_, middle, inner, parts, width), rows, card = values.shape, math.prod(shape[:-1]), cards.card(self._device)
        aligned = binding.is_aligned(values) and width % 8 == 0
        settings = config.merge(rows, parts, width, aligned, card)
        arguments = (
            binding.view("outs", values, aligned),
            binding.view("stats", logs),
            address("out", outs.dtype, True),
            address("lse", torch.float32),
            (*map(integer, (rows, middle, inner, parts)), integer(width, 8 if aligned else 1)),
            real(math.log2(base)),
            real(scale),
            integer(4 * card.processors),
        )
        blocks = ceil_div(rows, settings.rows) * ceil_div(width, settings.channels)
        self._bound = Bound(merge, self._device, arguments, settings, blocks, ("outs", "stats", "out", "lse"))

    def _run(self, outs: torch.Tensor, stats: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._copies:
            outs, stats = (_three_axes_first(t, *self._axes) for t in (outs, stats))
        out, lse = cards.allocate(*self._out_size, outs.dtype), cards.allocate(*self._lse_size, torch.float32)
        self._bound(cards.current_stream(self._device), (outs, stats, out, lse))
        return out, lse
