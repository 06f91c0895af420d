"""Experts' row counts, as every op takes them: a list, or a tensor that only the device reads."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch

Splits = torch.Tensor | Sequence[int]
MOST_GROUPS = 1 << 16


def count_code(shape: Sequence[int]) -> str:
    """The `array` type that holds any count of these rows. A launch takes less time with the shorter one."""
    return "H" if shape[-2] < 1 << 16 else "I"


def check_list(splits: Splits, groups: int | None, shape: Sequence[int]) -> Sequence[int]:
    """For `[rows, in]` or `[groups, capacity, in]`. Making an array of them is the fastest check that there is."""
    if torch.compiler.is_compiling():  # the op checks them, so that other counts need no other graph
        return list(splits)
    try:
        counts = array(count_code(shape), splits if type(splits) is list else list(splits))
    except TypeError:
        raise TypeError(f"splits is {splits!r}; it must be a list of integers or a tensor of them") from None
    except OverflowError:
        raise ValueError(f"splits is {splits}; each count must be 0 or more, and no more than the rows") from None
    if groups is not None and len(counts) != groups:
        raise ValueError(f"splits is {splits}; it must have a count for each of the {groups} groups")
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


def take(splits: Splits | None, shape: Sequence[int]) -> tuple[torch.Tensor | None, Sequence[int] | None]:
    """As a tensor, or as a checked list."""
    if splits is None or isinstance(splits, torch.Tensor):
        return splits, None
    if len(shape) not in (2, 3):
        raise ValueError(f"x has shape {tuple(shape)}; it must be [rows, in] or [experts, capacity, in]")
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


def bounded_on_device(counts: torch.Tensor, rows: int) -> torch.Tensor:
    """The same for packed groups, in int32 and without waiting."""
    ends = counts.clamp(0, rows).cumsum(0).clamp(max=rows)
    return ends.diff(prepend=ends.new_zeros(1)).int()


def spans(counts: Sequence[int], packed: bool = True) -> list[tuple[int | slice, ...]]:
    """Each group's index into the rows."""
    if not packed:
        return [(group, slice(count)) for group, count in enumerate(counts)]
    return [(slice(end - count, end),) for count, end in zip(counts, accumulate(counts), strict=True)]
