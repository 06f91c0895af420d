"""Integers from the host, as a kernel's arguments. Unlike a copy, that never waits, and a graph can capture it."""

import struct
from collections.abc import Sequence
from functools import cache

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime import card as cards
from ..runtime.launch import Kernel, Scalar, pointer
from ..runtime.sizes import ceil_div

PAIRS = 64  # in a launch


@gluon.jit
def _write(target: gl.tensor, pairs: gl.tuple) -> None:
    for index in gl.static_range(len(pairs)):
        gl.store(target + index, pairs[index])


@cache
def _kernel(device: int) -> Kernel:
    return Kernel(
        _write, cards.card(device), (pointer(torch.int64), (Scalar("i64"),) * PAIRS), (), warps=1, overlap=False
    )


def upload(values: Sequence[int], device: int) -> torch.Tensor:
    """As int32, followed by zeros up to a whole launch. `device` must be the current one."""
    size = 2 * PAIRS * ceil_div(len(values), 2 * PAIRS)
    result = cards.allocate((size,), (1,), torch.int32)
    packed = struct.pack(f"{len(values)}i{4 * (size - len(values))}x", *values)
    for launch, pairs in enumerate(struct.iter_unpack(f"{PAIRS}q", packed)):
        _kernel(device)(1, cards.current_stream(device), result.data_ptr() + 8 * PAIRS * launch, *pairs)
    return result
