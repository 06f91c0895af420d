"""`KVCache.append` and `Rope.apply` on an NVIDIA GPU."""

from dataclasses import asdict

import torch

from ..runtime import card as cards
from ..runtime.binding import Bound, integer
from ..runtime.sizes import ceil_div
from ..runtime.strides import dense_size
from . import binding
from .kernels import standalone
from .operands import Appended, Rotation, Storage
from .settings import Standalone


class Append(cards.OnDevice):
    def __init__(self, storage: Storage, appended: Appended, style: str | None) -> None:
        self._device, self._views = storage.k.device.index, binding.TokenViews()
        (_, page_size, heads, _), tokens = storage.k.shape, appended.k_slots.numel()
        cache, form = binding.cache_arguments(storage, style, binding.card_for(storage.k, storage.k.dtype))
        arguments = (
            cache,
            self._views("new_k", appended.new_k, tail=storage.tail),
            self._views("new_v", appended.new_v),
            *(self._views(name, getattr(appended, name), 0) for name in ("k_slots", "v_slots")),
            binding.angle_arguments(Rotation(*appended[-3:]), self._views),
            *map(integer, (tokens, heads, page_size)),
        )
        settings = Standalone(**asdict(form))
        blocks, names = ceil_div(tokens * heads, settings.rows), Storage._fields + Appended._fields
        self._bound = Bound(standalone.append, self._device, arguments, settings, blocks, names)

    def _run(self, storage: Storage, appended: Appended) -> None:
        appended = self._views.prepare(appended)
        self._bound(cards.current_stream(self._device), (*storage, *appended))


class Rotate(cards.OnDevice):
    def __init__(self, x: torch.Tensor, rotation: Rotation, style: str) -> None:
        self._device, self._views = x.device.index, binding.TokenViews()
        self._copy_x = binding.by_token(x, 2) is None
        result, tokens, (heads, dim) = (
            torch.empty(x.shape, dtype=x.dtype, device="meta"),
            x.shape[:-2].numel(),
            x.shape[-2:],
        )
        self._size = dense_size(x.shape)
        arguments = (
            self._views("x", result if self._copy_x else x),
            self._views("out", result),
            binding.angle_arguments(rotation, self._views),
            *map(integer, (tokens, heads)),
        )
        settings = Standalone(dim, 0, True, style, binding.card_for(x).overlaps_launches, (False, False))
        blocks, names = ceil_div(tokens * heads, settings.rows), ("x", "out", *Rotation._fields)
        self._bound = Bound(standalone.rotate, self._device, arguments, settings, blocks, names)

    def _run(self, x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        x, rotation = binding.dense(x) if self._copy_x else x, self._views.prepare(rotation)
        result = cards.allocate(*self._size, x.dtype)
        self._bound(cards.current_stream(self._device), (x, result, *rotation))
        return result
