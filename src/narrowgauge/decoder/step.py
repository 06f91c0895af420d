"""`Step`: one forward pass's attention. It appends to a `Store`, and picks the kernel that suits the pass."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..attention import plain
from ..attention.api import attention
from ..attention.rope import Rope, unpack
from .latent import UpProjection
from .store import Store

# Expanding a cached token costs DeepSeek's heads as much arithmetic as it saves about 170 new ones.
MOST_ABSORBED = 128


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
        self._angles: dict[Rope, Any] = {}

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
        if softcap is None and not q.is_cuda and cache.k_scale is None:
            return _sdpa(*self._append_on_host(layer, q, k, v, rope), None if first else self._mask(window), scale)
        if softcap is not None or not first:
            options: Any = {"scale": scale, "window": window, "softcap": softcap, "beam_table": self._beams}
            return attention(q, cache, self._lengths, append=(k, v), rope=rope, **options)  # type: ignore[return-value]
        rope = rope and rope.at(self._positions)
        cache.append(k, v, self._slots, rope=rope)
        if cache.k_scale is None:
            k = cache.k[:, : self._new]
        elif rope is not None:  # a prompt sees its own tokens unrounded
            k = rope.apply(k)
        return _sdpa(q if rope is None else rope.apply(q), k, v, None, scale)

    def attend_latent(
        self, layer: int, q: torch.Tensor, latents: torch.Tensor, tails: torch.Tensor, up: UpProjection,
        scale: float | None,
    ) -> torch.Tensor:  # fmt: skip
        """MLA, for `[batch, new, heads, dim]`. The `tails` are the rotated channels that all heads' keys share."""
        cache, first = self._caches[layer], self._longest == self._new
        if not first and self._new <= MOST_ABSORBED and (absorbed := up.absorb()) is not None:
            options: Any = {"scale": scale, "beam_table": self._beams, "append": (tails, latents)}
            return absorbed.result(attention(absorbed.queries(q), cache, self._lengths, **options))  # type: ignore[arg-type]
        cache.append(tails, latents, self._slots)
        if not first:
            latents, tails = self._read(layer)
        k, v = (heads.transpose(1, 2) for heads in up.expand(latents.transpose(1, 2), tails.transpose(1, 2)))
        return _sdpa(q, k, v, None if first else self._mask(None), scale)

    def _read(self, layer: int) -> list[torch.Tensor]:
        return self._store.read(layer, self._store.positions[: self._longest].expand(len(self._lengths), -1))

    def _append_on_host(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rope: Rope | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The queries, and all keys and values. The ops' PyTorch forms take too many steps, and a row at a time."""
        if rope is not None:
            (cos, sin, _), style = unpack(rope)
            if rope not in self._angles:
                self._angles[rope] = plain.look_up(cos, sin, self._positions).unbind()  # type: ignore[arg-type]
            both = plain.turn(torch.cat([q, k], 2), *self._angles[rope], style)  # type: ignore[call-arg, arg-type]
            q, k = both.split_with_sizes([q.shape[2], k.shape[2]], 2)
        keys, values = self._caches[layer].k, self._caches[layer].v
        keys.flatten(0, 1)[self._slots], values.flatten(0, 1)[self._slots] = k, v
        if self._beams is None:
            return q, keys[:, : self._longest], values[:, : self._longest]
        keys, values = self._read(layer)
        return q, keys, values


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, scale: float | None) -> torch.Tensor:
    """Not by cuDNN, which plans for each new length for longer than most prompts take."""
    q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)  # `sdpa_kernel` would cost as much as the launch
    try:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    finally:
        if before:
            torch.backends.cuda.enable_cudnn_sdp(True)
    return mixed.transpose(1, 2)
