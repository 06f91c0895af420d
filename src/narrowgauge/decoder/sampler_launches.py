"""The chain of launches that chooses tokens."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..device.describe import view
from ..runtime import card as cards
from ..runtime.binding import Bound, address, integer
from ..runtime.sizes import ceil_div, next_power_of_two
from . import sampler_kernels
from .sampler import SLOTS, Sampler
from .sampler_kernels import Rows, Search

SETTLED_BITS = 24  # of a threshold, which is more than any 16-bit logit has
HELD = "marks", "counts", "options", "noise", "pads", "tokens", "reports"
NAMES = "logits", *HELD, "peaks", "leaders", "weights", "state"


@dataclass(frozen=True)
class Settings:
    parts: int  # at most
    overlap: bool
    warps: int
    part = 2048  # tokens
    registers = None
    shared_bytes = 0


class Choose(cards.OnDevice):
    def __init__(self, sampler: Sampler, logits: torch.Tensor) -> None:
        self._device, (batch, vocabulary) = logits.device.index, logits.shape
        (draws, top_k, top_p), aligned = sampler.sampling.kind, vocabulary % 16 == 0
        parts, card = ceil_div(vocabulary, Settings.part), cards.card(self._device)
        blocks, self._launches = batch * parts, list[Bound]()
        # Once the card is full, fewer warps have less to exchange.
        settings = Settings(
            max(next_power_of_two(parts), 64), card.overlaps_launches, 8 if blocks <= 2 * card.processors else 4
        )
        # Tallies write to the two halves of the weights and the state in turn.
        sizes = (blocks, torch.int64), (blocks, torch.int64), (32 * blocks, torch.float32), (6 * batch, torch.int32)
        self._scratch = [((size,), (1,), dtype) for size, dtype in sizes]
        rows = Rows(
            view("logits", logits, aligned),
            view("marks", sampler.marks[:batch], aligned),
            address("counts", torch.int32),
            address("options", torch.float32),
            integer(vocabulary, 16 if aligned else 1),
        )
        peaks, leaders = address("peaks", torch.int64), address("leaders", torch.int64)

        def add(kernel: Any, *arguments: Any, blocks: int = blocks, warps: int = settings.warps) -> None:
            chosen = replace(settings, warps=warps)
            self._launches.append(Bound(kernel, self._device, (rows, *arguments), chosen, blocks, NAMES))

        if top_p:
            add(sampler_kernels.race, (), (), peaks)
        earlier: Any = ()
        for given in [()] * top_k + [(peaks,)] * top_p:
            for shift in range(28, 28 - SETTLED_BITS, -4):
                half = shift // 4 % 2
                weights = address("weights", torch.float32, True, half * 64 * blocks)
                search = Search(weights, address("state", torch.int32, offset=half * 12 * batch), integer(shift))
                add(sampler_kernels.tally, earlier, given, search)
                earlier = search
        add(sampler_kernels.race, earlier, view("noise", sampler.noise[:batch], aligned) if draws else (), leaders)
        results = address("pads", torch.int32), address("tokens", torch.int64), view("reports", sampler.reports)
        add(sampler_kernels.crown, leaders, *results, integer(SLOTS), blocks=batch, warps=1)

    def _run(self, sampler: Sampler, logits: torch.Tensor) -> None:
        scratch = (cards.allocate(*size) for size in self._scratch)
        tensors, stream = (
            (logits, *(getattr(sampler, name) for name in HELD), *scratch),
            cards.current_stream(self._device),
        )
        for launch in self._launches:
            launch(stream, tensors)
