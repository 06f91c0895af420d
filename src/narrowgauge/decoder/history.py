"""`History`: a padded batch's tokens so far, as transformers counts them, over a `Store` that holds no padding."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from .step import Step
from .store import Form, Store

Optional = torch.Tensor | None
HEADROOM = 1024  # tokens, over all rows, that are cheap to have to spare
LEAST_GROWTH = 128  # in columns, since growing costs a copy and a capture


class History:
    """It has `width` columns. `_real`, on the host, marks the first of those that hold a token, and the rest all do.

    A new store comes from `supply`. It has room for no more than the `expected` columns, unless the chat `continues`.
    """

    def __init__(self) -> None:
        self.supply: Callable[[Form, int, int], Store] = Store
        self.expected, self.continues = 0, False
        self.clear()

    def clear(self) -> None:
        self.store: Store | None = None
        self.batch = self.width = 0
        self._real: Optional = None

    def real(self) -> torch.Tensor:
        known = torch.ones(self.batch, 0, dtype=torch.bool, device="cpu") if self._real is None else self._real
        return F.pad(known, (0, self.width - known.shape[1]), value=True)

    def _set(self, real: torch.Tensor) -> None:
        assert self.store is not None
        (self.batch, self.width), self._real = real.shape, None if real.all() else real
        self.store.set_lengths(real.sum(1))

    def keep(self, rows: torch.Tensor, kept: Optional = None, width: int = 0) -> None:
        """Copy these rows' `kept` tokens to a new store, with room for `width` columns."""
        assert self.store is not None
        real = self.real()[rows]
        kept = real if kept is None else kept
        positions = (real.cumsum(1) - 1).clamp_min(0).gather(1, _real_first(kept))
        form = self.store.form
        store = self._new_store(form, len(rows), max(width, self.width))
        store.take(self.store, rows.to(form.device), positions.to(form.device))
        self.store = store
        self._set(kept)

    def _new_store(self, form: Form, batch: int, width: int) -> Store:
        spare = HEADROOM // max(batch, 1)
        room = width + max(width // 2, spare, LEAST_GROWTH)
        if self.expected >= width:
            room = min(room, self.expected + spare * self.continues)
        return self.supply(form, batch, room)

    def _all_rows(self) -> torch.Tensor:
        return torch.arange(self.batch, device="cpu")

    def reserve(self, new: int) -> Store:
        assert self.store is not None
        if self.width + new > self.store.capacity:
            self.keep(self._all_rows(), width=self.width + new)
        return self.store

    def begin(self, form: Form, batch: int, new: int, mask: Optional) -> tuple[Step, Optional]:
        """The step for `new` more columns, and how to order each row's tokens for it, so that padding comes last.

        A `mask` covers the old columns too. It can hide their tokens, for good.
        """
        if mask is not None and mask.shape != (batch, self.width + new):
            wanted = [batch, self.width + new]
            raise ValueError(
                f"attention_mask has shape {list(mask.shape)}; it must be {wanted}, with the cached tokens"
            )
        if self.store is None or not self.width:
            self.store, self.batch, self._real = self._new_store(form, batch, new), batch, None
        elif (batch, form) != (self.batch, self.store.form):
            raise ValueError(f"the cache holds {self.batch} rows of {self.store.form}; it must hold {batch} of {form}")
        given = (
            torch.ones(batch, self.width + new, dtype=torch.bool, device="cpu") if mask is None else mask.bool().cpu()
        )
        real, arriving = self.real(), given[:, self.width :]
        if (real & ~given[:, : self.width]).any():
            real = real & given[:, : self.width]
            self.keep(self._all_rows(), real, self.width + new)
        store, lengths = self.reserve(new), real.sum(1) + new
        store.set_lengths(lengths)  # padding is appended too, and dropped by `end`
        order = None if arriving.all() else _real_first(arriving).to(form.device)
        self.pending = Step(store, batch, new, int(lengths.max())), order, torch.cat([real, arriving], 1)
        return self.pending[:2]

    def end(self) -> None:
        self._set(vars(self).pop("pending")[2])

    def crop(self, width: int) -> None:
        if self.store is not None and self.store.beams is not None and width < self.width:
            self.keep(self._all_rows())  # or a row would write over tokens that others still use
        if self.store is not None:
            self._set(self.real()[:, :width])

    def reorder(self, sources: torch.Tensor) -> None:
        assert self.store is not None
        if len(sources) == self.batch and (self._real is None or self._real[sources.cpu()].equal(self._real)):
            self.store.reorder(sources.to(self.store.form.device))
        else:
            self.keep(sources.cpu())

    def columns(self, layer: int, start: int) -> list[torch.Tensor]:
        """Keys and values from a column on, as `[batch, kv_heads, columns, dim]`. Padding repeats a neighbour."""
        assert self.store is not None
        positions = (self.real().cumsum(1) - 1).clamp_min(0)[:, start:].to(self.store.form.device)
        return [tensor.transpose(1, 2) for tensor in self.store.read(layer, positions)]

    def fill(self, form: Form, layers: Sequence[Sequence[torch.Tensor]], real: torch.Tensor) -> None:
        """From each layer's keys and values in that shape, which may lack their first columns."""
        self.store, real = self._new_store(form, len(real), real.shape[1]), real.bool().cpu()
        starts = torch.arange(len(real), device="cpu")[:, None] * self.store.capacity
        slots = torch.where(real, starts + real.cumsum(1) - 1, -1).to(form.device)
        for cache, (k, v) in zip(self.store.caches(len(real)), layers, strict=True):
            cache.append(k.transpose(1, 2), v.transpose(1, 2), slots[:, real.shape[1] - k.shape[2] :])
        self._set(real)


def _real_first(real: torch.Tensor) -> torch.Tensor:
    return (~real).argsort(dim=1, stable=True)


def arrange(tokens: torch.Tensor, order: Optional, back: bool = False) -> torch.Tensor:
    """`[batch, new, ...]` into a step's order, or `back`."""
    if order is None:
        return tokens
    return tokens[torch.arange(len(order), device=order.device)[:, None], order.argsort(1) if back else order]
