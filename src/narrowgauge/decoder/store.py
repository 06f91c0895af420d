"""`Store`: the keys and values of all a model's layers. A row's tokens lie together from its start."""

from functools import partial
from typing import Any, NamedTuple

import torch

from ..attention.cache import KVCache
from ..runtime.sizes import ceil_div, next_power_of_two

CAPACITY_STEPS = 32, 256  # for many rows and for few


class Form(NamedTuple):
    layers: int
    kv_heads: int
    dim: int
    dtype: torch.dtype
    device: torch.device
    stored: torch.dtype | None = None  # if it is not `dtype`
    latent: int | None = None  # in MLA, so many first channels of the keys are the values


def bucket(batch: int) -> int:
    """Batches of one bucket share a CUDA graph."""
    return next_power_of_two(batch) if batch <= 8 else 8 * ceil_div(batch, 8)


def _planes(cache: KVCache) -> list[torch.Tensor]:
    """Its memory, each part once."""
    latent = cache.v.shape != cache.k.shape
    planes = (cache.k, cache.k_scale) if latent else (cache.k, cache.v, cache.k_scale, cache.v_scale)
    return [plane for plane in planes if plane is not None]


def _first_rows(cache: KVCache, batch: int) -> KVCache:
    k_scale, v_scale = (None if scale is None else scale[:batch] for scale in (cache.k_scale, cache.v_scale))
    return KVCache(cache.k[:batch], cache.v[:batch], k_scale=k_scale, v_scale=v_scale)


class Store:
    """Graphs are bound to its memory, so it never grows. Rows past the batch have no tokens.

    `beams`, once there is one, names the row that holds each position of each row.
    """

    @torch.inference_mode(False)  # so that it can be written in either mode
    def __init__(self, form: Form, batch: int, tokens: int) -> None:
        step = max(CAPACITY_STEPS[0], CAPACITY_STEPS[1] // next_power_of_two(batch))
        self.form, self.rows, self.capacity = form, bucket(batch), step * ceil_div(tokens, step)
        size, dtype = (self.rows, self.capacity, form.kv_heads, form.dim), form.stored or form.dtype
        allocate = partial(KVCache.allocate, *size, value_dim=form.latent, dtype=dtype, device=form.device)
        self._caches = {self.rows: [allocate() for _ in range(form.layers)]}
        self.lengths, self.live = torch.zeros(2, self.rows, dtype=torch.int32, device=form.device)
        self.row_numbers = torch.arange(self.rows, dtype=torch.int32, device=form.device)[:, None]
        self.positions = torch.arange(self.capacity, dtype=torch.int32, device=form.device)
        self._table = self.row_numbers.repeat(1, self.capacity)
        self.beams: torch.Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Without the views of its first rows, which a pickle would part from their memory."""
        return vars(self) | {"_caches": {self.rows: self._caches[self.rows]}}

    @property
    def nbytes(self) -> int:
        return self.form.layers * sum(plane.nbytes for plane in _planes(self.caches(self.rows)[0]))

    def caches(self, batch: int) -> list[KVCache]:
        """Each layer's first rows."""
        if batch not in self._caches:
            self._caches[batch] = [_first_rows(cache, batch) for cache in self._caches[self.rows]]
        return self._caches[batch]

    def set_lengths(self, lengths: torch.Tensor) -> None:
        """From the host."""
        both = torch.zeros(2, self.rows, dtype=torch.int32, device="cpu")
        both[0, : len(lengths)], both[1, : len(lengths)] = lengths, 1
        self.lengths.copy_(both[0], non_blocking=True)
        self.live.copy_(both[1], non_blocking=True)

    def reorder(self, sources: torch.Tensor) -> None:
        """Rows take over the tokens of others as long as they are, without moving any."""
        if self.beams is None:
            self.beams = self._table.copy_(self.row_numbers)
        batch = len(sources)
        written = self.positions < self.lengths[:batch, None]
        torch.where(written, self.beams[sources], self.row_numbers[:batch], out=self.beams[:batch])

    def _holders(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return rows[:, None] if self.beams is None else self.beams[rows[:, None], positions]

    def read(self, layer: int, positions: torch.Tensor) -> list[torch.Tensor]:
        """The keys and values at `[batch, tokens]` positions. For MLA, as in transformers, the latents and tails."""
        place = self._holders(self.row_numbers[: len(positions), 0], positions), positions
        planes = [plane[place] for plane in _planes(self.caches(self.rows)[layer])]
        if self.form.stored is not None:
            scaled = zip(planes[: len(planes) // 2], planes[len(planes) // 2 :], strict=True)
            planes = [(codes.float() * scale[..., None]).to(self.form.dtype) for codes, scale in scaled]
        return planes if self.form.latent is None else list(planes[0].tensor_split([self.form.latent], -1))

    def take(self, other: "Store", rows: torch.Tensor, positions: torch.Tensor) -> None:
        """Fill the first rows with these `[batch, tokens]` positions of those rows of `other`."""
        place = other._holders(rows, positions), positions
        for ours, theirs in zip(self.caches(len(rows)), other.caches(other.rows), strict=True):
            for target, source in zip(_planes(ours), _planes(theirs), strict=True):
                target[:, : positions.shape[1]] = source[place]
