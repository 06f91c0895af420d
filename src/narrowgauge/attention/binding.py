"""Describing the caller's tensors to the attention kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..device.arguments import View
from ..runtime import card as cards
from ..runtime.binding import address, integer, stride
from .kernels.arguments import Angles, Cache
from .operands import FP8, Optional, Rotation, Storage


def _strides(tensor: torch.Tensor) -> list[int]:
    """An axis of one element may have any stride, which would spoil what is known of the others."""
    return [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether the last axis is dense, and always starts on 16 bytes."""
    *outer, last = _strides(tensor)
    return last == 1 and tensor.data_ptr() % 16 == 0 and all(step * tensor.itemsize % 16 == 0 for step in outer)


def view(name: str, tensor: Optional, aligned: bool = False) -> Any:
    """Of a tensor that may be left out. An aligned one goes without its last stride."""
    if tensor is None:
        return ()
    dtype = torch.int8 if tensor.dtype == torch.bool else tensor.dtype
    multiple, strides = (16 // dtype.itemsize, _strides(tensor)[:-1]) if aligned else (1, _strides(tensor))
    return View(address(name, dtype, aligned), tuple(stride(step, dtype.itemsize, multiple) for step in strides))


def by_token(tensor: torch.Tensor, kept: int) -> torch.Tensor | None:
    """With one axis before the last `kept`, or None if that takes a copy. Heads must be aligned too."""
    leading = tensor.ndim - kept
    try:
        flat = tensor.view(tensor.shape[:leading].numel(), *tensor.shape[leading:])
    except RuntimeError:
        return None
    return flat if kept == 0 or is_aligned(flat) else None


def dense_size(shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What `card.allocate` takes."""
    return tuple(shape), torch.empty(shape, device="meta").stride()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class TokenViews:
    """Views of tensors with an axis of tokens. Those that have none are noted, to be copied before each launch."""

    def __init__(self) -> None:
        self.copied: set[str] = set()

    def __call__(self, name: str, tensor: Optional, kept: int = 2) -> Any:
        if tensor is None:
            return ()
        if by_token(tensor, kept) is None:
            self.copied.add(name)
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return view(name, by_token(tensor, kept), kept > 0)

    def prepare(self, record: Any) -> Any:
        return (
            record._replace(**{name: dense(getattr(record, name)) for name in self.copied}) if self.copied else record
        )


def cache_arguments(storage: Storage) -> tuple[Cache, bool]:
    """And whether the cache is aligned."""
    aligned = is_aligned(storage.k) and is_aligned(storage.v)
    k_scale, v_scale = (t.view(1) if t is not None and t.ndim == 0 else t for t in (storage.k_scale, storage.v_scale))
    pools = view("k", storage.k, aligned), view("v", storage.v, aligned)
    return Cache(*pools, view("k_scale", k_scale), view("v_scale", v_scale), integer(len(storage.k))), aligned


def angle_arguments(rotation: Rotation, views: TokenViews) -> Any:
    cos, sin, positions = rotation
    if cos is None:
        return ()
    return Angles(view("cos", cos), view("sin", sin), views("positions", positions, 0), *map(integer, cos.shape))


def card_for(tensor: torch.Tensor, *dtypes: torch.dtype) -> cards.Card:
    card = cards.card(tensor.device.index)
    if FP8 in dtypes and card.capability < 89:
        raise ValueError(f"the GPU is an sm_{card.capability}, which has no FP8; use an int8 cache and a 16-bit result")
    return card


class OnDevice:
    """A plan, which runs with its tensors' device current."""

    _device: int
    _run: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        if cards.current_index() == self._device:
            return self._run(*arguments)
        with torch.cuda.device(self._device):
            return self._run(*arguments)
