"""Lets the compiler see one tensor for each buffer that a cache writes to, however many views of it there are.

PyTorch miscompiles writes to graph inputs that share memory, and to views of an input that has a storage offset. So a
cache enters a graph as whole buffers (`anchor`, `rederive`), and the ops write to whole buffers (`split`, `join`).
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch._prims_common import compute_required_storage_length as storage_length

from ..runtime.tracing import needs_dispatcher
from .operands import Storage

# For each field of `Storage` that is a view: its buffer, shape, strides and offset.
Anchors = list[tuple[torch.Tensor, tuple[int, ...], tuple[int, ...], int] | None]
_buffers: WeakValueDictionary[tuple[int, torch.dtype], torch.Tensor] = WeakValueDictionary()


def _written(cache: Storage) -> list[tuple[int, torch.Tensor]]:
    """K, V and per-token scales, with their fields."""
    scales = [(field, t) for field, t in ((5, cache.k_scale), (6, cache.v_scale)) if t is not None and t.ndim == 3]
    return [(0, cache.k), (1, cache.v), *scales]


def _buffer(view: torch.Tensor) -> torch.Tensor:
    """All of the view's storage, as the same tensor for every cache in it."""
    memory = view.untyped_storage()
    key, size = (memory._cdata, view.dtype), memory.nbytes() // view.itemsize
    buffer = _buffers.get(key)
    if buffer is None or buffer.numel() != size or buffer.untyped_storage() is not memory:
        # The caller's own tensor if possible, as it may be an input of the same graph.
        buffer = view if view._base is None else view._base
        if buffer.numel() != size or buffer.dtype != view.dtype or not buffer.is_contiguous():
            buffer = view.as_strided((size,), (1,), 0)
        _buffers[key] = buffer
    return buffer


def anchor(cache: Storage) -> Anchors | None:
    """Found ahead of tracing, which cannot reach a tensor's storage and does not guard on its offset."""
    if needs_dispatcher(cache.k, cache.v, cache.k_scale, cache.v_scale):
        return None
    anchors: list[Any] = [None] * len(cache)
    for field, view in _written(cache):
        buffer = _buffer(view)
        if buffer is not view:
            anchors[field] = buffer, tuple(view.shape), view.stride(), view.storage_offset()
    return anchors if any(anchors) else None


def rederive(cache: Storage, anchors: Anchors) -> Storage:
    """The same views, taken inside the graph. Even the shape of an original could make it an input."""
    return Storage._make([cache[i] if a is None else a[0].as_strided(*a[1:]) for i, a in enumerate(anchors)])


def _span(tensor: Any) -> tuple[Any, Any]:
    start = tensor.storage_offset()
    return start * tensor.itemsize, storage_length(tensor.shape, tensor.stride(), start) * tensor.itemsize


def _collides(base: Any, siblings: list[torch.Tensor], trace: Any) -> bool:
    """Whether another written input of the graph is in the same storage in this op, or interleaved in any op."""
    # The wrapped tensor shows what memory is shared, but only until the first write replaces it.
    seen = vars(trace).setdefault("_narrowgauge_bases", {})
    _, mine = seen.setdefault(id(base), (base, torch._from_functional_tensor(base.elem)))
    for other, theirs in seen.values():
        if other is not base and mine.untyped_storage() is theirs.untyped_storage():
            (start, end), (other_start, other_end) = _span(mine), _span(theirs)
            if any(other is sibling for sibling in siblings) or (start < other_end and other_start < end):
                return True
    return False


def _refusal(field: int) -> ValueError:
    return ValueError(
        f"the cache's {Storage._fields[field]} shares memory in a way that torch.compile cannot write to; "
        "build the KVCache outside the compiled function, or inside it from plain views of one whole buffer, "
        "and keep each dtype in a buffer of its own"
    )


def split(cache: Storage, trace: Any) -> tuple[list[Any], ...]:
    """The arguments of `join`, from the tensors that the functionalisation mode `trace` sees."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    buffers: list[torch.Tensor] = []
    owners: list[int] = []
    geometry: list[int | torch.SymInt] = []
    others: list[Any] = list(cache)
    for field, view in _written(cache):
        base: Any = view if get_base(view) is None else get_base(view)
        # A base that is itself a view, as after `view(dtype)`, would be copied whole on every call.
        # Inductor copies one that has an offset from the wrong place, which may lie outside the buffer.
        whole = base.dtype == view.dtype and base.is_base_tensor() and statically_known_true(base.storage_offset() == 0)
        if not whole or _collides(base, buffers, trace):
            raise _refusal(field)
        index = next((i for i, buffer in enumerate(buffers) if buffer is base), len(buffers))
        if index == len(buffers):
            buffers.append(base)
        owners += field, index
        # Inductor takes a bare symbolic offset from a copy of the view, where it is 0. A sum keeps its true formula.
        geometry += view.storage_offset() + 1 - 1, *view.shape, *view.stride()
        others[field] = None
    return buffers, owners, geometry, others


def join(buffers: list[torch.Tensor], owners: list[int], geometry: list[int], others: list[Any]) -> Storage:
    """`owners` has each written view's field and buffer, and `geometry` its offset, shape and strides."""
    fields = list(others)
    for field, index in zip(owners[::2], owners[1::2], strict=True):
        buffer, ndim = buffers[index], 4 if field < 2 else 3
        if buffer.storage_offset():  # no guard keeps a graph that was traced on a whole buffer from a slice
            raise _refusal(field)
        offset, *geometry = geometry
        fields[field] = buffer.as_strided(geometry[:ndim], geometry[ndim : 2 * ndim], offset)
        geometry = geometry[2 * ndim :]
    return Storage(*fields)
