"""A kernel's argument types and values, declared together. Only the addresses are left for each launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from . import card as cards
from .launch import Kernel, Scalar, pointer
from .scratch import Scratch

SCRATCH_TYPES = pointer(torch.float32), pointer(torch.int64, 8), Scalar("i64")


@dataclass(frozen=True)
class Number:
    type: Scalar
    value: int | float


@dataclass(frozen=True)
class Address:
    """That of the launch's tensor of this name."""

    type: Scalar
    name: str


def integer(value: int, multiple: int = 1) -> Number:
    return Number(Scalar("i32" if abs(value) < 1 << 31 else "i64", multiple), value)


def stride(elements: int, itemsize: int, multiple: int) -> Number:
    """32 bits if they hold it in bytes too, because a product with it is then one instruction."""
    return Number(Scalar("i32" if elements * itemsize < 1 << 31 else "i64", multiple), elements)


def real(value: float) -> Number:
    return Number(Scalar("fp32"), float(value))


def address(name: str, dtype: torch.dtype, aligned: bool = False) -> Address:
    return Address(pointer(dtype, 16 if aligned else dtype.itemsize), name)


def _types(tree: Any) -> Any:
    return getattr(type(tree), "_make", tuple)(map(_types, tree)) if isinstance(tree, tuple) else tree.type


def _leaves(tree: Any) -> Iterator[Number | Address]:
    for item in tree:
        yield from _leaves(item) if isinstance(item, tuple) else (item,)


@cache
def _compile(function: Any, device: int, types: tuple[Any, ...], settings: Any) -> Kernel:
    sizes = {"warps": settings.warps, "registers": settings.registers, "shared_bytes": settings.shared_bytes}
    return Kernel(function, cards.card(device), types, (settings,), **sizes)


class Bound:
    """One launch of a kernel that takes `arguments`, then the `scratch` if there is one, and then its `settings`."""

    def __init__(
        self, function: Any, device: int, arguments: tuple[Any, ...], settings: Any, blocks: int, names: Sequence[str],
        scratch: Scratch | None = None,
    ) -> None:  # fmt: skip
        types = _types(arguments) + ((SCRATCH_TYPES,) if scratch else ())
        self._kernel, self._blocks, self._scratch = _compile(function, device, types, settings), blocks, scratch
        leaves = list(_leaves(arguments))
        self._numbers = [leaf.value if isinstance(leaf, Number) else 0 for leaf in leaves]
        self._addresses = [(i, names.index(leaf.name)) for i, leaf in enumerate(leaves) if isinstance(leaf, Address)]

    def __call__(self, stream: int, tensors: Sequence[Any]) -> torch.Tensor | None:
        """With `tensors` in the order of `names`. Hold the result, its scratch, if the next launch does not wait."""
        values, memory = self._numbers.copy(), None
        for place, index in self._addresses:
            values[place] = tensors[index].data_ptr()
        if self._scratch:
            memory, scratch = self._scratch.allocate()
            values += scratch
        self._kernel(self._blocks, stream, *values)
        return memory
