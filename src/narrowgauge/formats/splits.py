"""Experts' row counts, as every op takes them: a list, or a tensor that only the device reads."""

from collections.abc import Sequence
from itertools import accumulate
from operator import index

import torch

Splits = torch.Tensor | Sequence[int]
MOST_GROUPS = 1 << 16


def check_list(splits: Splits, groups: int | None, shape: Sequence[int]) -> list[int]:
    """For `[rows, in]` or `[groups, capacity, in]`."""
    try:
        counts = list(map(index, splits))
    except TypeError:
        raise TypeError(f"splits is {splits!r}; it must be a list of integers or a tensor of them") from None
    groups = len(counts) if groups is None else groups
    if len(counts) != groups or min(counts, default=0) < 0:
        raise ValueError(f"splits is {counts}; it must have a count of 0 or more for each of the {groups} groups")
    if len(shape) == 2 and sum(counts) != shape[0]:
        raise ValueError(f"splits sums to {sum(counts)}; it must sum to the {shape[0]} rows")
    if len(shape) == 3 and max(counts, default=0) > shape[1]:
        raise ValueError(f"splits holds {max(counts)}; no count may exceed the capacity of {shape[1]} rows")
    return counts


def check_tensor(counts: torch.Tensor, groups: int, device: torch.device) -> None:
    if counts.shape != (groups,) or counts.dtype not in (torch.int32, torch.int64) or counts.device != device:
        raise ValueError(
            f"splits is {tuple(counts.shape)} of {counts.dtype} on {counts.device}; "
            f"it must be a list, or ({groups},) of torch.int32 or torch.int64 on {device}"
        )


def take(splits: Splits | None, shape: Sequence[int]) -> tuple[torch.Tensor | None, list[int] | None]:
    """As a tensor, or as a checked list."""
    if splits is None or isinstance(splits, torch.Tensor):
        return splits, None
    return None, check_list(splits, shape[0] if len(shape) == 3 else None, shape)


def bounded(splits: Splits | None, shape: Sequence[int]) -> list[int]:
    """As kernels read them: a negative count is 0, and groups end where the rows do. This waits for a tensor."""
    if splits is None:
        return [shape[1]] * shape[0]
    counts = [min(max(int(count), 0), shape[-2]) for count in (splits.tolist() if torch.is_tensor(splits) else splits)]
    if len(shape) == 3:
        return counts
    return [
        min(count, max(shape[0] - start, 0)) for count, start in zip(counts, accumulate([0, *counts]), strict=False)
    ]


def spans(counts: Sequence[int], packed: bool = True) -> list[tuple[int | slice, ...]]:
    """Each group's index into the rows."""
    if not packed:
        return [(group, slice(count)) for group, count in enumerate(counts)]
    return [(slice(end - count, end),) for count, end in zip(counts, accumulate(counts), strict=True)]
