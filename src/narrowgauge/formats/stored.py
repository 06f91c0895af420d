"""Fetch a checkpoint's tensors, refusing any that is missing or has the wrong form."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)


class IntScheme(NamedTuple):
    """What a layer's tensors leave open. An `IntWeight` has these attributes too."""

    shape: torch.Size
    bits: int
    group_size: int | None
    symmetric: bool


def fetch(
    tensors: Mapping[str, torch.Tensor], name: str, shape: tuple[int | None, ...], dtypes: tuple[torch.dtype, ...]
) -> torch.Tensor:
    """A size of None in `shape` stands for any number of groups."""
    if name not in tensors:
        raise ValueError(f"{name} is missing; it must be stored beside {', '.join(tensors)}")
    tensor = tensors[name]
    if tensor.ndim != len(shape) or any(want not in (None, got) for got, want in zip(tensor.shape, shape, strict=True)):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {str(shape).replace('None', 'groups')}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    return tensor
