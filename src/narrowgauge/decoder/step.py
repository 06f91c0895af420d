"""`Step`: one forward pass's attention. It appends to a `Store`, and picks the kernel that suits the pass."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..attention.api import attention
from ..attention.rope import Rope
from .store import Store

# cuDNN's plans for each new length, which takes longer than most prompts do.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Sight(NamedTuple):
    """A layer's options."""

    scale: float | None
    window: int | None
    softcap: float | None


class Step:
    """The store's lengths count the `new` tokens already. The `longest` row has so many, if the host knows."""

    def __init__(self, store: Store, batch: int, new: int, longest: int | None) -> None:
        self._store, self._new, self._longest = store, new, longest
        self._caches, self._lengths = store.caches(batch), store.lengths[:batch]
        self._beams = None if store.beams is None else store.beams[None, :batch]
        self._masks: dict[int | None, torch.Tensor] = {}

    @cached_property
    def _positions(self) -> torch.Tensor:
        return self._lengths[:, None] - self._new + self._store.positions[: self._new]

    @cached_property
    def _slots(self) -> torch.Tensor:
        return self._store.row_numbers[: len(self._lengths)].long() * self._store.capacity + self._positions

    def _mask(self, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            behind = self._positions[:, None, :, None] - self._store.positions[: self._longest]
            self._masks[window] = (behind >= 0) & (behind < (window or self._store.capacity))
        return self._masks[window]

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rope: Rope | None, sight: Sight
    ) -> torch.Tensor:
        """For `[batch, new, heads, dim]`."""
        cache, (scale, window, softcap) = self._caches[layer], sight
        first = self._longest == self._new and (window is None or self._new <= window)
        # Off the GPU our attention takes a row at a time, so SDPA serves every pass that it can.
        if softcap is not None or not (first or (not q.is_cuda and cache.k_scale is None)):
            options = {"scale": scale, "window": window, "softcap": softcap, "beam_table": self._beams}
            return attention(q, cache, self._lengths, append=(k, v), rope=rope, **options)  # type: ignore[return-value, arg-type]
        if rope is not None:
            rope = rope.at(self._positions)
            q, k = rope.apply(q), rope.apply(k)
        cache.append(k, v, self._slots)
        if not first and self._beams is None:
            k, v = cache.k[:, : self._longest], cache.v[:, : self._longest]
        elif not first:
            k, v = self._store.read(layer, self._store.positions[: self._longest].expand(len(q), -1))
        mask = None if first else self._mask(window)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        with sdpa_kernel(BACKENDS):
            return F.scaled_dot_product_attention(q, k, v, mask, 0.0, first, scale=scale, enable_gqa=True).transpose(
                1, 2
            )
