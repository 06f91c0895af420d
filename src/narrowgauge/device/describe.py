"""Describing a caller's tensor to a kernel."""

from typing import Any

import torch

from ..formats.routed import Routed
from ..runtime.binding import address, integer, stride
from ..runtime.strides import live_strides
from .arguments import Gather, Groups, View


def view(name: str, tensor: torch.Tensor | None, aligned: bool = False, offset: int = 0) -> Any:
    """Of a tensor that may be left out. An aligned one goes without its last stride."""
    if tensor is None:
        return ()
    dtype = torch.int8 if tensor.dtype == torch.bool else tensor.dtype
    multiple, strides = (16 // dtype.itemsize, live_strides(tensor)[:-1]) if aligned else (1, live_strides(tensor))
    start = address(name, dtype, aligned, offset)
    return View(start, tuple(stride(step, dtype.itemsize, multiple) for step in strides))


def routed_groups(routed: Routed) -> Groups:
    """In the launch's tensor "counts". Only the product that gathers comes straight after the routing."""
    values = View(address("counts", routed.ids or torch.int32), (integer(1),))
    counts, owners = ((), values) if routed.ids else (values, ())
    return Groups(counts, integer(routed.experts), integer(routed.slots), owners, (), integer(int(routed.share > 0)))


def routed_gather(routed: Routed) -> Any:
    slots = View(address("counts", torch.int32, offset=routed.offset(1)), (integer(1),))
    return Gather(() if routed.ids else slots, integer(routed.share)) if routed.share else ()
