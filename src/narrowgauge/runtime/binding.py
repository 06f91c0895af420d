"""A kernel's argument types and values, declared together. Only the addresses are left for each launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

import torch

from . import card as cards
from .launch import Kernel, Scalar, pointer


@dataclass(frozen=True)
class Number:
    type: Scalar
    value: int | float


@dataclass(frozen=True)
class Address:
    """A launch's address of this name."""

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
    """One launch of a kernel whose last parameter is its `settings`. A call gives the addresses, in the order of `names`."""

    def __init__(
        self, function: Any, device: int, arguments: tuple[Any, ...], settings: Any, blocks: int, names: Sequence[str]
    ) -> None:
        self._kernel, self._blocks = _compile(function, device, _types(arguments), settings), blocks
        leaves = list(_leaves(arguments))
        self._numbers = [leaf.value if isinstance(leaf, Number) else 0 for leaf in leaves]
        self._arrange = itemgetter(
            *(names.index(leaf.name) if isinstance(leaf, Address) else len(names) + i for i, leaf in enumerate(leaves))
        )

    def __call__(self, stream: int, addresses: list[int]) -> None:
        self._kernel(self._blocks, stream, *self._arrange(addresses + self._numbers))
