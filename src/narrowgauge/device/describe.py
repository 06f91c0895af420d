"""Describing a caller's tensor to a kernel."""

from typing import Any

import torch

from ..runtime.binding import address, stride
from ..runtime.strides import live_strides
from .arguments import View


def view(name: str, tensor: torch.Tensor | None, aligned: bool = False, offset: int = 0) -> Any:
    """Of a tensor that may be left out. An aligned one goes without its last stride."""
    if tensor is None:
        return ()
    dtype = torch.int8 if tensor.dtype == torch.bool else tensor.dtype
    multiple, strides = (16 // dtype.itemsize, live_strides(tensor)[:-1]) if aligned else (1, live_strides(tensor))
    start = address(name, dtype, aligned, offset)
    return View(start, tuple(stride(step, dtype.itemsize, multiple) for step in strides))
