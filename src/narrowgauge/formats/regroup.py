"""Turn any assignment of columns to groups into the equal, consecutive groups that kernels read.

This serves act-order checkpoints and slices that cut through a group. Columns are sorted by group, and each group is
filled to a whole number of stored groups by repeating its last column with a weight of zero.
"""

import torch

from .int_format import GROUP_SIZES, IntFormat, Planes


def _best_size(counts: torch.Tensor, form: IntFormat, bits_per_group: int) -> int:
    """The group size, at most the present one, that takes the least memory."""

    def stored_bits(size: int) -> int:
        groups = int(((counts + size - 1) // size).sum())
        return (groups * size - int(-counts[-1] % size)) * form.bits + groups * bits_per_group

    assert form.group_size is not None
    return min((size for size in GROUP_SIZES if size <= form.group_size), key=stored_bits)


def consecutive(width: int, size: int | None, device: torch.device) -> torch.Tensor:
    """The `group_index` of a weight without act-order."""
    return torch.arange(width, dtype=torch.int32, device=device) // (size or width)


def is_consecutive(group_index: torch.Tensor, size: int | None) -> bool:
    return bool((group_index == consecutive(len(group_index), size, group_index.device)).all())


def regroup(plain: Planes, form: IntFormat, group_index: torch.Tensor) -> tuple[Planes, IntFormat, torch.Tensor | None]:
    """The regrouped weight, and the input column behind each stored column (None if they are the same)."""
    group_index = group_index.long().cpu()
    if plain.scales.shape[-1] == form.groups and is_consecutive(group_index, form.group_size):
        return plain, form, None
    groups, counts = group_index.unique(return_counts=True)
    size = _best_size(counts, form, 8 * plain.scales.element_size())
    pieces = (counts + size - 1) // size
    spans = pieces * size
    spans[-1] = counts[-1]  # the last group may stay short

    owner = torch.repeat_interleave(spans)
    place = torch.arange(len(owner)) - (spans.cumsum(0) - spans)[owner]
    columns = group_index.argsort(stable=True)[(counts.cumsum(0) - counts)[owner] + place.minimum(counts[owner] - 1)]
    in_order = torch.equal(columns, torch.arange(form.in_features))

    device = plain.codes.device
    filler, columns = (place >= counts[owner]).to(device), columns.to(device)
    sources = groups.repeat_interleave(pieces).to(device)
    zeros = None if plain.zeros is None else plain.zeros[..., sources]
    blank = form.midpoint if plain.zeros is None else plain.zeros[..., groups[owner].to(device)]
    regrouped = Planes(torch.where(filler, blank, plain.codes[..., columns]), plain.scales[..., sources], zeros)
    return regrouped, form._replace(group_size=size, width=len(owner)), None if in_order else columns.int()


def stored_positions(columns: torch.Tensor, in_features: int) -> torch.Tensor:
    """Where each input column is stored. Fillers follow the column that they repeat."""
    positions = torch.arange(len(columns), device=columns.device)
    return positions.new_empty(in_features).scatter_reduce_(0, columns.long(), positions, "amin", include_self=False)
