"""`quantize_weight`: round a weight to int4 or int8, searching each group for its best scale."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..formats.int_format import FLOATS, IntFormat, check_scheme, check_weight_shape
from ..formats.int_weight import IntWeight

# Elements worked on at once: enough to hide launch costs on a GPU, few enough to stay in a CPU's cache.
CPU_SLAB = 1 << 20
GPU_SLAB = 1 << 24

# The search divides the step that just spans a group by each of these, so those above 1 clip its extremes. Harder
# clipping would lower the error of the weights but raise that of the model, whose largest weights matter most.
ZOOMS = {
    4: tuple(percent / 100 for percent in range(86, 110, 2)),
    8: tuple(permille / 1000 for permille in range(944, 1025, 7)),
}

# What a unit of plain squared error may cost, in units of emphasised error, where rows share one allowance.
PRICES = tuple(2.0**power for power in range(4, -8, -1))


class Search(NamedTuple):
    """Stacks of `[rows, groups, 1]`, with squared errors in units of the square of each group's `size`."""

    scales: torch.Tensor
    zeros: torch.Tensor
    even: torch.Tensor
    emphasised: torch.Tensor
    round_to_nearest: torch.Tensor  # the part of `even` that belongs to its forms
    size: torch.Tensor  # its largest magnitude

    def pick(self, best: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.scales.gather(0, best)[0], self.zeros.gather(0, best)[0]


def quantize_weight(
    weight: torch.Tensor, *, bits: int = 4, group_size: int | None = 128, symmetric: bool = True
) -> IntWeight:
    """Quantise an `[out, in]` or `[experts, out, in]` weight on its own device. `group_size=None` is per channel.

    Scales have the weight's dtype, and symmetric ones may be negative. No group has a larger squared error than
    round-to-nearest would give it, except that for int8 per channel this holds for each matrix and not for each row.
    """
    check_options(bits, group_size, symmetric)
    check_weight(weight)
    rows, width = weight.shape[-2:]
    form = IntFormat(bits, group_size, rows, width, width)
    scales = weight.new_empty(*weight.shape[:-1], form.groups)
    zeros = torch.empty_like(scales, dtype=torch.uint8)
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    if not weight.is_meta:
        height = max(1, (CPU_SLAB if weight.is_cpu else GPU_SLAB) // width)
        for matrix, *planes in zip(
            *(t if t.ndim == 3 else [t] for t in (weight.detach(), codes, scales, zeros)), strict=True
        ):
            slabs = matrix.split(height)
            emphasis = _grouped(_column_emphasis(slabs), form)
            searches = (_search(slab, emphasis, form, symmetric) for slab in slabs)
            choices: Iterable[Sequence[torch.Tensor]]
            if bits == 8 and group_size is None:
                choices = zip(*(part.split(height) for part in _choose_together(searches)), strict=True)
            else:
                choices = map(_choose_apart, searches)
            for start, slab, (scale, zero) in zip(range(0, rows, height), slabs, choices, strict=True):
                rounded = _levels(_grouped(slab, form) / scale, zero, form, symmetric).add_(zero)
                results = rounded.flatten(-2)[:, :width], scale[..., 0], zero[..., 0]
                for plane, result in zip(planes, results, strict=True):
                    plane[start : start + height] = result
    return IntWeight.from_codes(codes, scales, None if symmetric else zeros, bits, group_size)


def check_options(bits: int, group_size: int | None, symmetric: bool) -> None:
    check_scheme(bits, group_size)
    if type(symmetric) is not bool:
        raise ValueError(f"symmetric is {symmetric!r}; it must be True or False")


def check_weight(weight: torch.Tensor, name: str = "weight") -> None:
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"{name} is a {type(weight).__name__}; it must be a tensor")
    check_weight_shape(name, weight.shape)
    if weight.dtype not in FLOATS:
        raise ValueError(f"{name} has dtype {weight.dtype}; it must be float16, bfloat16 or float32")
    # Unlike aminmax and isfinite, these make no copy of a strided weight.
    if not weight.is_meta and not torch.stack([weight.amin(), weight.amax()]).isfinite().all():
        raise ValueError(f"{name} holds NaN or inf; it must be finite")


def _column_emphasis(slabs: Sequence[torch.Tensor]) -> torch.Tensor:
    """How much each column's error counts.

    A few inputs of a trained layer are far larger than the rest. They tend to meet columns whose weights are mostly
    small, or which hold a very large one. benchmarks/quality.py shows the effect of any change here.
    """
    parts = [(sizes.sum(0, dtype=torch.float32), sizes.amax(0)) for sizes in map(torch.abs, slabs)]
    totals, peaks = (torch.stack(part).float() for part in zip(*parts, strict=True))
    totals, peaks = (size / size.sort().values[len(size) // 2] for size in (totals.sum(0), peaks.amax(0)))
    small, peaked = (ratio.nan_to_num(nan=1.0).clamp(1, 10) for ratio in (1 / totals, peaks))
    emphasis = (small * peaked).square()
    return emphasis / emphasis.square().mean().sqrt()


def _grouped(values: torch.Tensor, form: IntFormat) -> torch.Tensor:
    """Zero always has an exact code, so padding a short last group changes nothing."""
    size = form.group_size or form.width
    return F.pad(values, (0, -form.width % size)).float().contiguous().unflatten(-1, (-1, size))


def _levels(
    steps: torch.Tensor, zero: torch.Tensor, form: IntFormat, symmetric: bool, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Code minus zero, for values that are measured in steps."""
    rounded = torch.round(steps, out=out)
    if symmetric:  # bounds that are numbers are much the faster
        return rounded.clamp_(-form.midpoint, form.midpoint - 1)
    return rounded.clamp_(min=-zero).clamp_(max=2 * form.midpoint - 1 - zero)


def _search(slab: torch.Tensor, emphasis: torch.Tensor, form: IntFormat, symmetric: bool) -> Search:
    groups = _grouped(slab, form)
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    size = high.maximum(-low)
    high = torch.where(high == low, 1.0, high)  # any scale suits a group of zeros, so give it an ordinary one
    scales, zeros = _candidates(low, high, form, symmetric, slab.dtype)
    largest = high.maximum(-low)
    if form.bits == 8:  # clipping gains next to nothing here, so large weights count for more too
        squares = (groups / largest).square_()
        emphasis = emphasis * squares.div_(squares.mean(-1, keepdim=True)).nan_to_num_().add_(1).sqrt_()

    # Errors are summed in steps, so that the squares of tiny or huge weights stay in range.
    errors = scales.new_empty(2, *scales.shape)
    steps, rounded = torch.empty_like(groups), torch.empty_like(groups)
    for scale, zero, even, emphasised in zip(scales, zeros, *errors, strict=True):
        torch.div(groups, scale, out=steps)
        steps -= _levels(steps, zero, form, symmetric, rounded)
        torch.linalg.vector_norm(steps, dim=-1, keepdim=True, out=even)
        torch.linalg.vector_norm(steps.mul_(emphasis), dim=-1, keepdim=True, out=emphasised)
    errors.mul_(scales / largest).square_()
    for extreme in (low, high):  # rounding must not carry a weight out of its dtype's range
        decoded = _levels(extreme / scales, zeros, form, symmetric) * scales
        errors.masked_fill_(decoded.abs() > torch.finfo(slab.dtype).max, torch.inf)
    even, emphasised = errors
    return Search(scales, zeros, even, emphasised, even[: -len(ZOOMS[form.bits])], size[None])


def _choose_apart(search: Search) -> tuple[torch.Tensor, torch.Tensor]:
    """The least emphasised error that leaves no group worse than any form of round-to-nearest."""
    worse = search.even > search.round_to_nearest.amin(0)
    return search.pick(search.emphasised.masked_fill_(worse, torch.inf).min(0, keepdim=True).indices)


def _choose_together(searches: Iterable[Search]) -> tuple[torch.Tensor, torch.Tensor]:
    """Hold only the whole matrix to that bound, because a long row has too few scales that meet it alone."""
    search = Search(*(torch.cat(parts, 1) for parts in zip(*searches, strict=True)))
    shares = (search.size / search.size.amax()).square()

    def total(errors: torch.Tensor) -> torch.Tensor:
        return (errors * shares).nan_to_num(nan=torch.inf).sum((1, 2, 3))

    allowance = total(search.round_to_nearest).amin()
    best = search.even.min(0, keepdim=True).indices
    for price in PRICES:
        trial = search.emphasised.add(search.even, alpha=price).min(0, keepdim=True).indices
        best = torch.where(total(search.even.gather(0, trial)) <= allowance, trial, best)
    return search.pick(best)


def _candidates(
    low: torch.Tensor, high: torch.Tensor, form: IntFormat, symmetric: bool, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stacks of scales, rounded to `dtype`, and of their zeros: the forms of round-to-nearest, then the zooms."""
    middle, top = form.midpoint, 2 * form.midpoint - 1
    least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    largest = high.maximum(-low)
    # The sign that gives the largest weight the side with the extra level.
    signed = torch.where(high > -low, -largest, largest) / middle
    if symmetric:
        spanning = signed
        plain = [largest / divisor for divisor in (middle - 1, middle - 0.5, middle)]
    else:
        spanning = (high / 2 - low / 2) / (top / 2)  # halved, because the whole span can overflow
        plain = [spanning, signed]
    plain.append(plain[0] + least)  # a subnormal scale can round down by a third, and clip as much
    scales = torch.stack([*plain, *(spanning / zoom for zoom in ZOOMS[form.bits])]).to(dtype).float()
    scales.masked_fill_(scales == 0, least)
    if symmetric:
        return scales, scales.new_full((), middle).expand_as(scales)
    zeros = top / 2 - (high / 2 + low / 2) / scales  # clip both ends alike
    zeros[0] = -low / scales[0]
    zeros[1] = middle  # with `signed`, this keeps a constant group exact and never overflows
    return scales, zeros.round_().clamp_(0, top)
