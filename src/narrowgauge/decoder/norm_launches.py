"""Plans that launch the kernels of norms and routers. A norm's `constants` are its eps and offset."""

from dataclasses import dataclass
from typing import Any

import torch

from ..device.describe import view
from ..runtime import card as cards
from ..runtime.binding import Bound, address, integer, real
from ..runtime.sizes import ceil_div, next_power_of_two
from . import norm_kernels

Optional = torch.Tensor | None
Constants = tuple[float, float]


@dataclass(frozen=True)
class Settings:
    warps: int
    padded: int
    overlap: bool
    registers = None
    shared_bytes = 0


def _norm(name: str, gains: Optional, constants: Any) -> tuple[Any, ...]:
    return () if gains is None else (address(name, gains.dtype, True), *map(real, constants))


class Normalize(cards.OnDevice):
    def __init__(
        self, y: torch.Tensor, after: Optional, residual: Optional, gains: torch.Tensor, router: Optional,
        after_constants: Constants | None, constants: Constants,
    ) -> None:  # fmt: skip
        self._device, (tokens, width), experts = y.device.index, y.shape, 1 if router is None else len(router)
        self._rows, self._logits = ((tokens, width), (width, 1), y.dtype), ((tokens, experts), (experts, 1), y.dtype)
        result, logits = (torch.empty(size[0], dtype=y.dtype, device="meta") for size in (self._rows, self._logits))
        padded = max(next_power_of_two(width), 256)
        settings = Settings(min(padded // 256, 8), padded, cards.card(self._device).overlaps_launches)
        arguments = (
            view("y", y, True), _norm("after", after, after_constants), view("residual", residual, True),
            view("total", None if residual is None else result, True), _norm("gains", gains, constants),
            view("x", result, True), view("router", router, True), view("logits", None if router is None else logits),
            integer(experts), integer(width, 8),
        )  # fmt: skip
        names = "y", "after", "residual", "gains", "router", "x", "total", "logits"
        self._bound = Bound(norm_kernels.normalize, self._device, arguments, settings, tokens * experts, names)

    def _run(
        self, y: torch.Tensor, after: Optional, residual: Optional, gains: torch.Tensor, router: Optional
    ) -> tuple[Optional, ...]:
        results = (
            cards.allocate(*self._rows),
            None if residual is None else cards.allocate(*self._rows),
            None if router is None else cards.allocate(*self._logits),
        )
        self._bound(cards.current_stream(self._device), (y, after, residual, gains, router, *results))
        return results


class NormalizeHeads(cards.OnDevice):
    def __init__(
        self, x: torch.Tensor, first: torch.Tensor, second: torch.Tensor, constants: Constants, split: int
    ) -> None:
        self._device, (tokens, heads, width) = x.device.index, x.shape
        settings = Settings(4, next_power_of_two(width), cards.card(self._device).overlaps_launches)
        norms = _norm("first", first, constants), _norm("second", second, constants)
        arguments = view("x", x, True), *norms, integer(split), integer(heads), integer(width, 8)
        blocks, names = tokens * ceil_div(heads, 256 * settings.warps // settings.padded), ("x", "first", "second")
        self._bound = Bound(norm_kernels.normalize_heads, self._device, arguments, settings, blocks, names)

    def _run(self, *tensors: torch.Tensor) -> None:
        self._bound(cards.current_stream(self._device), tensors)


class ChooseExperts(cards.OnDevice):
    def __init__(self, logits: torch.Tensor, top_k: int, renormalizes: bool) -> None:
        self._device, (tokens, experts) = logits.device.index, logits.shape
        self._sizes = [((tokens, top_k), (top_k, 1), dtype) for dtype in (torch.int32, torch.float32)]
        ids, shares = (torch.empty(tokens, top_k, dtype=size[2], device="meta") for size in self._sizes)
        padded, aligned = max(next_power_of_two(experts), 8), experts % 8 == 0
        settings = Settings(min(padded // 8, 16), padded, cards.card(self._device).overlaps_launches)
        counts = integer(experts, 8 if aligned else 1), integer(top_k), integer(top_k if renormalizes else experts)
        arguments = view("logits", logits, aligned), view("ids", ids), view("shares", shares), *counts
        names = "logits", "ids", "shares"
        self._bound = Bound(norm_kernels.choose_experts, self._device, arguments, settings, tokens, names)

    def _run(self, logits: torch.Tensor) -> list[torch.Tensor]:
        results = [cards.allocate(*size) for size in self._sizes]
        self._bound(cards.current_stream(self._device), (logits, *results))
        return results
