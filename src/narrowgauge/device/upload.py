"""Integers from the host, as a kernel's arguments. Unlike a copy, that never waits, and a graph can capture it."""

from collections.abc import Sequence
from functools import cache
from struct import Struct
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime import card as cards
from ..runtime.binding import Number, address
from ..runtime.launch import Kernel, Scalar, pointer

WORDS = 64  # of 8 bytes, that a launch uploads
TABLE_WORDS = 32, 64, 128, 384  # a kernel's arguments end at 4 KB


@gluon.jit
def _write(target: gl.tensor, words: gl.tuple) -> None:
    for index in gl.static_range(len(words)):
        gl.store(target + index, words[index])


@cache
def _kernel(device: int) -> Kernel:
    return Kernel(
        _write, cards.card(device), (pointer(torch.int64), (Scalar("i64"),) * WORDS), (), warps=1, overlap=False
    )


def _upload_bytes(packed: bytes, device: int) -> torch.Tensor:
    packed += bytes(-len(packed) % (8 * WORDS))
    result = cards.allocate((len(packed) // 4,), (1,), torch.int32)
    for launch, words in enumerate(Struct(f"{WORDS}q").iter_unpack(packed)):
        _kernel(device)(1, cards.current_stream(device), result.data_ptr() + 8 * WORDS * launch, *words)
    return result


def upload(values: Sequence[int], device: int) -> torch.Tensor:
    """As int32, followed by zeros up to a whole launch. `device` must be the current one."""
    return _upload_bytes(Struct(f"{len(values)}i").pack(*values), device)


class Table:
    """Integers that are a kernel's first `arguments`. Too many for that are uploaded, as its tensor "table"."""

    def __init__(self, nbytes: int) -> None:
        count = next((words for words in TABLE_WORDS if nbytes <= 8 * words), 0)
        self._words = Struct(f"{count}q")
        self.arguments: tuple[Any, ...] = (Number(Scalar("i64"), 0),) * count or (address("table", torch.int64),)

    def send(self, packed: bytes, device: int) -> tuple[Any, torch.Tensor | None]:
        """The launch's first values, or else its tensor."""
        size = self._words.size
        return (self._words.unpack(packed.ljust(size, b"\0")), None) if size else ((), _upload_bytes(packed, device))


@gluon.constexpr_function
def _parameter_text(kernel: str, index: int) -> str:
    return f"{{ .reg .b64 a; mov.b64 a, {kernel}_param_{index}; cvta.param.u64 $0, a; }}"


@gluon.jit
def find_parameter(KERNEL: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    """Its address in global memory."""
    return gl.inline_asm_elementwise(_parameter_text(KERNEL, INDEX), "=l", [], gl.int64, True, 1)


@gluon.jit
def find_table(KERNEL: gl.constexpr, arguments: gl.tuple) -> gl.tensor:
    return arguments[0] if len(arguments) == 1 else find_parameter(KERNEL, 0).to(gl.pointer_type(gl.int64))
