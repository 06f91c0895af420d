"""Describing the caller's tensors to the attention kernels."""

from typing import Any

import torch

from ..device.describe import view
from ..runtime import card as cards
from ..runtime.binding import integer
from ..runtime.strides import is_aligned
from .kernels.arguments import Angles, Cache
from .operands import FP8, Optional, Rotation, Storage
from .settings import Heads


def by_token(tensor: torch.Tensor, kept: int) -> torch.Tensor | None:
    """With one axis before the last `kept`, or None if that takes a copy. Heads must be aligned too."""
    leading = tensor.ndim - kept
    try:
        flat = tensor.view(tensor.shape[:leading].numel(), *tensor.shape[leading:])
    except RuntimeError:
        return None
    return flat if kept == 0 or is_aligned(flat) else None


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class TokenViews:
    """Views of tensors with an axis of tokens. Those that have none are noted, to be copied before each launch."""

    def __init__(self) -> None:
        self.copied: set[str] = set()

    def __call__(self, name: str, tensor: Optional, kept: int = 2, tail: int = 0) -> Any:
        """With a `tail`, of just so many last channels."""
        if tensor is None:
            return ()
        if by_token(tensor, kept) is None:
            self.copied.add(name)
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return view(name, by_token(tensor, kept), kept > 0, tail and (tensor.shape[-1] - tail) * tensor.itemsize)

    def prepare(self, record: Any) -> Any:
        return (
            record._replace(**{name: dense(getattr(record, name)) for name in self.copied}) if self.copied else record
        )


def cache_arguments(storage: Storage, style: str | None, card: cards.Card) -> tuple[Cache, Heads]:
    k, v = storage[:2]
    aligned = is_aligned(k) and is_aligned(v)
    per_token = _per_token(storage.k_scale), _per_token(storage.v_scale)
    k_scale, v_scale = (t.view(1) if t is not None and t.ndim == 0 else t for t in (storage.k_scale, storage.v_scale))
    if storage.tail:
        pools = view("k", k, aligned, v.shape[3] * k.stride(3) * k.itemsize), view("k", k, aligned)
    else:
        pools = view("k", k, aligned), view("v", v, aligned)
    cache = Cache(*pools, view("k_scale", k_scale), view("v_scale", v_scale), integer(len(k)))
    return cache, Heads(v.shape[3], storage.tail, aligned, style, card.overlaps_launches, per_token)


def _per_token(scale: Optional) -> bool:
    return scale is not None and scale.ndim == 3


def angle_arguments(rotation: Rotation, views: TokenViews) -> Any:
    cos, sin, positions = rotation
    if cos is None:
        return ()
    return Angles(view("cos", cos), view("sin", sin), views("positions", positions, 0), *map(integer, cos.shape))


def card_for(tensor: torch.Tensor, *dtypes: torch.dtype) -> cards.Card:
    card = cards.card(tensor.device.index)
    if FP8 in dtypes and not card.converts_fp8:
        raise ValueError(f"the GPU is an sm_{card.capability}, which has no FP8; use an int8 cache and a 16-bit result")
    return card
