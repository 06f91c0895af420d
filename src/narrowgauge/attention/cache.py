"""`KVCache`."""

from collections.abc import Hashable
from functools import cached_property

import torch

from ..runtime.checks import expect_tensor
from ..runtime.plans import Plans, kinds
from ..runtime.sizes import ceil_div
from ..runtime.tracing import needs_dispatcher
from . import aliasing, dispatch, ops, plain
from .checks import INDICES, check_append, check_latent_memory, check_storage, expect, pair, refuse_gradients
from .operands import LARGEST_CODE, Appended, Optional, Storage
from .rope import Rope, unpack

OneOrPair = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
_checked = Plans(check_storage)


class KVCache:
    """The caller's keys and values, and how to find a row's tokens in them. Nothing is copied.

    Args:
        k, v: `[pages, page_size, kv_heads, dim]`, or `[batch, max_len, kv_heads, dim]` without a table. Any strides.
            fp16, bf16, FP8 e4m3 or int8. For MLA there is one head, and v is the view `k[..., :512]`.
        page_table: `[batch, pages]`, or a pair of them for K and V. Unused entries may hold anything.
        k_scale, v_scale: fp32 factors of the stored values: 0-d, `[kv_heads]`, or `k.shape[:-1]` in an 8-bit cache.
            For MLA, `k_scale` alone serves both.
    """

    def __init__(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        page_table: OneOrPair | None = None,
        *,
        k_scale: Optional = None,
        v_scale: Optional = None,
    ) -> None:
        tables = pair("page_table", page_table) if isinstance(page_table, (tuple, list)) else (page_table, None)
        self._wrap(Storage(k, v, tables[0], tables[1], None, k_scale, v_scale))

    def _wrap(self, storage: Storage) -> None:
        latent = _is_narrower(storage.v, storage.k)
        if latent and storage.v_scale is None:
            storage = storage._replace(v_scale=storage.k_scale)
        self._storage = storage
        if traced := needs_dispatcher(*storage):
            check_storage(storage)
        else:  # an engine may wrap its tensors anew for every call
            _checked.find(self._kind, storage)
        if latent:
            (ops.expect_latent if traced else check_latent_memory)(storage.k, storage.v)
        self._anchors = aliasing.anchor(storage)

    @classmethod
    def from_csr(
        cls,
        k: torch.Tensor,
        v: torch.Tensor,
        page_offsets: torch.Tensor,
        page_indices: torch.Tensor,
        *,
        k_scale: Optional = None,
        v_scale: Optional = None,
    ) -> "KVCache":
        """Row r's pages are `page_indices[page_offsets[r] : page_offsets[r + 1]]`."""
        expect_tensor("page_offsets", page_offsets)
        expect_tensor("page_indices", page_indices)
        cache = object.__new__(cls)
        cache._wrap(Storage(k, v, page_indices, None, page_offsets, k_scale, v_scale))
        return cache

    @classmethod
    def allocate(
        cls,
        batch: int,
        max_len: int,
        kv_heads: int,
        dim: int,
        *,
        value_dim: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        page_size: int | None = None,
        device: torch.device | str | None = None,
    ) -> "KVCache":
        """Zeros. An 8-bit cache gets a scale for each token and head, and a paged one a table of pages in order.

        With a `value_dim` under `dim` it is MLA's: so many first channels of the keys are the values.
        """
        if min(batch, max_len) < 0 or min(kv_heads, dim, 1 if page_size is None else page_size) < 1:
            sizes = f"{batch}, {max_len}, {kv_heads}, {dim} and {page_size}"
            raise ValueError(f"batch, max_len, kv_heads, dim and page_size are {sizes}; they must be positive")
        if value_dim is not None and not 0 < value_dim <= dim:
            raise ValueError(f"value_dim is {value_dim}; it must be from 1 to dim, which is {dim}")
        table, pages, tokens, latent = None, batch, max_len, value_dim not in (None, dim)
        if page_size is not None:
            width = ceil_div(max_len, page_size)
            pages, tokens = batch * width, page_size
            table = torch.arange(pages, dtype=torch.int32, device=device).view(batch, width)
        k = torch.zeros(pages, tokens, kv_heads, dim, dtype=dtype, device=device)
        v = k[..., :value_dim] if latent else torch.zeros_like(k)
        if dtype not in LARGEST_CODE:
            return cls(k, v, table)
        # A head's scales lie together, as they are read.
        scale = torch.ones(pages, kv_heads, tokens, dtype=torch.float32, device=device).mT
        return cls(k, v, table, k_scale=scale, v_scale=scale if latent else scale.clone())

    def __getstate__(self) -> Storage:
        storage = self._storage
        return storage._replace(v=torch.empty(0, storage.v.shape[3])) if storage.tail else storage  # just its width

    def __setstate__(self, storage: Storage) -> None:
        # Anchored afresh, since pickling gives each tensor its own memory.
        self._wrap(storage._replace(v=storage.k[..., : -storage.tail]) if storage.tail else storage)

    @property
    def k(self) -> torch.Tensor:
        return storage_of(self).k

    @property
    def v(self) -> torch.Tensor:
        return storage_of(self).v

    @property
    def k_scale(self) -> Optional:
        return storage_of(self).k_scale

    @property
    def v_scale(self) -> Optional:
        return storage_of(self).v_scale

    @property
    def page_table(self) -> OneOrPair | None:
        _, _, k_table, v_table, page_offsets, _, _ = storage_of(self)
        if k_table is None or page_offsets is not None:
            return None
        return k_table if v_table is None else (k_table, v_table)

    @cached_property
    def _kind(self) -> Hashable:
        return kinds(self._storage)

    def slots(self, rows: torch.Tensor, positions: torch.Tensor) -> OneOrPair:
        """For `append`: where these positions of these rows lie, or -1 past the tables. The two broadcast."""
        for name, tensor in (("rows", rows), ("positions", positions)):
            expect_tensor(name, tensor)
            expect(name, tensor, [tensor.shape], INDICES, self.k.device)
        if any(a != b and a != 1 and b != 1 for a, b in zip(rows.shape[::-1], positions.shape[::-1], strict=False)):
            shapes = f"{list(rows.shape)} and {list(positions.shape)}"
            raise ValueError(f"rows and positions have shapes {shapes}; they must broadcast")
        found = plain.find_slots(storage_of(self), rows, positions)
        return found[0] if self._storage.v_table is None else found

    def append(self, k: torch.Tensor, v: torch.Tensor, slots: OneOrPair, *, rope: Rope | None = None) -> None:
        """Quantise and store `[..., kv_heads, dim]`, with k rotated first if there is a `rope`.

        A token's slot is `page * page_size + offset`, or `row * max_len + position` without a table. A slot outside the
        cache, such as -1, is skipped. A cache with two tables takes a pair. For MLA, k may be just the channels that
        follow v's, which are those that `rope` rotates.
        """
        appended, style = describe_append(self, k, v, slots, rope)
        storage = storage_of(self)
        if needs_dispatcher(*storage, *appended):
            check_append(storage, appended)
            ops.append(*storage, list(appended), style)
        else:
            dispatch.append(storage, self._kind, appended, style)


def _is_narrower(v: object, k: object) -> bool:
    return isinstance(v, torch.Tensor) and isinstance(k, torch.Tensor) and v.shape[-1:] != k.shape[-1:]


def storage_of(cache: KVCache) -> Storage:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}; it must be a KVCache")
    if cache._anchors is not None and torch.compiler.is_dynamo_compiling():
        return aliasing.rederive(cache._storage, cache._anchors)
    return cache._storage


def describe_append(
    cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: OneOrPair, rope: Rope | None
) -> tuple[Appended, str | None]:
    storage, (rotation, style) = storage_of(cache), unpack(rope)
    refuse_gradients("append", k, v, *storage, *rotation)
    if isinstance(slots, (tuple, list)) or storage.v_table is not None:
        return Appended(k, v, *pair("slots", slots), *rotation), style
    return Appended(k, v, slots, slots, *rotation), style
