"""A kernel's argument types and values, declared together. Only the addresses are left for each launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from . import card as cards
from .launch import BYTE_MAP, Kernel, Scalar, Tiles, pointer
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
    offset: int = 0  # in bytes


@dataclass(frozen=True)
class ByteMap:
    """For `device.tma`: the launch's tensor of this name as bytes. `strides` leaves out the dense last axis."""

    name: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    type = BYTE_MAP


@dataclass(frozen=True)
class TileMap:
    """For Gluon's own TMA: the launch's tensor of this name as a matrix. `index` counts the kernel's maps."""

    type: Tiles
    name: str
    index: int
    size: tuple[int, int, int]  # the stride, the height and the width


def integer(value: int, multiple: int = 1) -> Number:
    return Number(Scalar("i32" if abs(value) < 1 << 31 else "i64", multiple), value)


def stride(elements: int, itemsize: int, multiple: int) -> Number:
    """32 bits if they hold it in bytes too, because a product with it is then one instruction."""
    return Number(Scalar("i32" if elements * itemsize < 1 << 31 else "i64", multiple), elements)


def real(value: float) -> Number:
    return Number(Scalar("fp32"), float(value))


def address(name: str, dtype: torch.dtype, aligned: bool = False, offset: int = 0) -> Address:
    return Address(pointer(dtype, 16 if aligned else dtype.itemsize), name, offset)


def _types(tree: Any) -> Any:
    return getattr(type(tree), "_make", tuple)(map(_types, tree)) if isinstance(tree, tuple) else tree.type


def _leaves(tree: Any) -> Iterator[Number | Address | ByteMap | TileMap]:
    for item in tree:
        yield from _leaves(item) if isinstance(item, tuple) else (item,)


@cache
def _compile(function: Any, device: int, types: tuple[Any, ...], constants: tuple[Any, ...]) -> Kernel:
    settings = constants[-1]
    sizes = {"warps": settings.warps, "registers": settings.registers, "shared_bytes": settings.shared_bytes}
    return Kernel(function, cards.card(device), types, constants, **sizes, cluster=getattr(settings, "cluster", 1))


class Bound:
    """One launch of a kernel that takes `arguments`, the `scratch` if there is one, `constants` and its `settings`."""

    def __init__(
        self, function: Any, device: int, arguments: tuple[Any, ...], settings: Any, blocks: int, names: Sequence[str],
        scratch: Scratch | None = None, constants: tuple[Any, ...] = (),
    ) -> None:  # fmt: skip
        types = _types(arguments) + ((SCRATCH_TYPES,) if scratch else ())
        self._kernel = _compile(function, device, types, (*constants, settings))
        self._blocks, self._scratch = blocks, scratch
        self._numbers: list[Any] = []
        self._addresses, self._maps, self._tile_maps = [], [], []
        for leaf in _leaves(arguments):
            if isinstance(leaf, Number):
                self._numbers.append(leaf.value)
            elif isinstance(leaf, Address):
                self._addresses.append((len(self._numbers), names.index(leaf.name)))
                self._numbers.append(leaf.offset)
            elif isinstance(leaf, TileMap):
                self._tile_maps.append((len(self._numbers), names.index(leaf.name), leaf))
                self._numbers += [0] * 5
            else:
                self._maps.append((len(self._numbers), names.index(leaf.name), (leaf.sizes, leaf.strides, leaf.box)))
                self._numbers += [0] * 5

    def __call__(self, stream: int, tensors: Sequence[Any], first: Sequence[int] = ()) -> torch.Tensor | None:
        """With `tensors` in the order of `names`, and new values for the `first` numbers.

        Hold the result, its scratch, if the next launch does not wait.
        """
        values, memory = self._numbers.copy(), None
        if first:
            values[: len(first)] = first
        for place, index in self._addresses:
            values[place] += tensors[index].data_ptr()
        for place, index, geometry in self._maps:
            values[place] = self._kernel.byte_map(tensors[index].data_ptr(), *geometry)
        for place, index, tiles in self._tile_maps:
            values[place : place + 5] = self._kernel.tensor_map(tiles.index, tensors[index].data_ptr(), *tiles.size)
        if self._scratch:
            memory, scratch = self._scratch.allocate()
            values += scratch
        self._kernel(self._blocks, stream, *values)
        return memory
