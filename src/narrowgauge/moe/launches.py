"""Plans that launch the routing kernels. Only the shapes, strides and alignment of the tensors that they get count."""

from dataclasses import dataclass

import torch

from ..device.describe import view
from ..formats.routed import Routed
from ..runtime import card as cards
from ..runtime.binding import Bound, address, integer
from ..runtime.sizes import ceil_div
from ..runtime.strides import is_aligned
from . import kernels

Optional = torch.Tensor | None


@dataclass(frozen=True)
class Settings:
    warps: int
    overlap: bool
    aligned: bool = False
    unsorted: bool = False
    runs: int = 0  # of 32 slots, that a warp loads at once
    registers = None
    shared_bytes = 0


def _all_aligned(*matrices: Optional) -> bool:
    return all(matrix is None or (is_aligned(matrix) and matrix.shape[1] % 8 == 0) for matrix in matrices)


class Sort(cards.OnDevice):
    def __init__(self, ids: torch.Tensor, experts: int, device: int, spare: int = 0) -> None:
        self._device, self._size = device, (Routed(experts, ids.numel()).size + spare,)
        warps, runs = (4, 2) if ids.numel() <= 256 else (16, 4) if ids.numel() <= 4096 else (32, 8)
        settings = Settings(warps, cards.card(device).overlaps_launches, runs=runs)
        arguments = address("ids", ids.dtype), integer(ids.numel()), integer(experts), address("routing", torch.int32)
        self._bound = Bound(kernels.sort, device, arguments, settings, experts + 1, ("ids", "routing"))

    def _run(self, ids: torch.Tensor) -> torch.Tensor:
        routing = cards.allocate(self._size, (1,), torch.int32)
        self._bound(cards.current_stream(self._device), (ids.contiguous(), routing))
        return routing


class Combine(cards.OnDevice):
    """With `experts`, y is unsorted and `rows` are the ids. They start `offset` bytes into what a call gives."""

    def __init__(
        self, y: torch.Tensor, rows: torch.Tensor, weights: Optional, device: int, *, experts: int | None = None,
        offset: int = 0, fresh: bool = True, residual: Optional = None,
    ) -> None:  # fmt: skip
        (tokens, top_k), width, aligned = rows.shape, y.shape[1], _all_aligned(y, residual)
        self._device, self._result = device, ((tokens, width), (width, 1), y.dtype)
        settings = Settings(2, cards.card(device).overlaps_launches, aligned, experts is not None)
        arguments = (
            view("y", y, aligned),
            view("rows", rows, offset=offset),
            integer(experts or len(y)),
            view("weights", weights),
            view("residual", residual, aligned),
            view("out", torch.empty(tokens, width, dtype=y.dtype, device="meta"), aligned),
            integer(top_k),
            integer(width, 8 if aligned else 1),
            integer(int(fresh)),
        )
        blocks = tokens * ceil_div(width, 256 * settings.warps)
        names = "y", "rows", "weights", "residual", "out"
        self._bound = Bound(kernels.combine, device, arguments, settings, blocks, names)

    def _run(self, y: torch.Tensor, rows: torch.Tensor, weights: Optional, residual: Optional = None) -> torch.Tensor:
        out = cards.allocate(*self._result)
        self._bound(cards.current_stream(self._device), (y, rows, weights, residual, out))
        return out


class Spread(cards.OnDevice):
    def __init__(self, x: torch.Tensor, slots: torch.Tensor, weights: Optional, y: Optional, device: int) -> None:
        rows, width, aligned = len(slots), x.shape[1], _all_aligned(x, y)
        self._device, self._result = device, ((rows, width), (width, 1), x.dtype)
        self._dots = (0 if y is None else rows,), (1,), torch.float32
        settings = Settings(4, cards.card(device).overlaps_launches, aligned)
        arguments = (
            view("x", x, aligned),
            view("slots", slots),
            integer(rows),
            view("weights", weights),
            view("y", y, aligned),
            view("out", torch.empty(rows, width, dtype=x.dtype, device="meta"), aligned),
            view("dots", None if y is None else torch.empty(rows, dtype=torch.float32, device="meta")),
            integer(rows // len(x)),
            integer(width, 8 if aligned else 1),
        )
        names = "x", "slots", "weights", "y", "out", "dots"
        self._bound = Bound(kernels.spread, device, arguments, settings, ceil_div(rows, settings.warps), names)

    def _run(
        self, x: torch.Tensor, slots: torch.Tensor, weights: Optional, y: Optional
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, dots = cards.allocate(*self._result), cards.allocate(*self._dots)
        self._bound(cards.current_stream(self._device), (x, slots, weights, y, out, dots))
        return out, dots
