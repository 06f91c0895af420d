"""Indexing a quantised tensor."""

from contextlib import suppress
from operator import index
from types import EllipsisType
from typing import Any

Index = int | slice | EllipsisType


def full_index(key: Index | tuple[Index, ...], rank: int) -> list[Any]:
    parts: list[Any] = list(key) if isinstance(key, tuple) else [key]
    gap = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:gap], parts[gap + 1 :]
    parts = [*before, *[slice(None)] * (rank - len(before) - len(after)), *after]
    if len(parts) == rank and all(isinstance(part, slice) for part in parts[-2:]):
        with suppress(TypeError):
            return [part if isinstance(part, slice) else index(part) for part in parts]
    raise ValueError(f"the index is {key!r}; it must be slices of rows and columns, after an expert if there are any")
