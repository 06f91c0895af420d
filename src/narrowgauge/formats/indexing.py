"""Indexing a quantised tensor."""

from types import EllipsisType
from typing import Any

Index = int | slice | EllipsisType


def full_index(key: Index | tuple[Index, ...], rank: int) -> list[Any]:
    parts: list[Any] = list(key) if isinstance(key, tuple) else [key]
    gap = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:gap], parts[gap + 1 :]
    parts = [*before, *[slice(None)] * (rank - len(before) - len(after)), *after]
    if len(parts) != rank or not all(
        isinstance(p, slice if i >= rank - 2 else int | slice) for i, p in enumerate(parts)
    ):
        raise ValueError(f"the index is {key!r}; it must be slices of `out` and `in`, after an expert if there are any")
    return parts
