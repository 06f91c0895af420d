"""`quantize_weight`: round a weight to int4 or int8, searching each group for its best scale."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ..formats.int_format import FLOATS, IntFormat, Planes, check_scheme, check_weight_shape
from ..formats.int_weight import IntWeight

# Elements worked on at once: enough to hide launch costs on a GPU, few enough to stay in a CPU's cache.
CPU_SLAB = 1 << 20
GPU_SLAB = 1 << 24

# The search divides the step that just spans a group by each of these, so those above 1 clip its extremes. Harder
# clipping would lower the error of the weights but raise that of the model, whose largest weights matter most.
ZOOMS = {
    4: tuple(percent / 100 for percent in range(86, 110, 2)),
    8: tuple(permille / 1000 for permille in range(960, 1020, 5)),
}


def quantize_weight(
    weight: torch.Tensor, *, bits: int = 4, group_size: int | None = 128, symmetric: bool = True
) -> IntWeight:
    """Quantise an `[out, in]` or `[experts, out, in]` weight on its own device. `group_size=None` is per channel.

    Scales have the weight's dtype, and symmetric ones may be negative. No group has a larger squared error than
    round-to-nearest would give it.
    """
    check_scheme(bits, group_size)
    if type(symmetric) is not bool:
        raise ValueError(f"symmetric is {symmetric!r}; it must be True or False")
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
            emphasis = _column_emphasis(matrix.split(height))
            for start in range(0, rows, height):
                results = _quantize_slab(matrix[start : start + height], emphasis, form, symmetric)
                for plane, result in zip(planes, results, strict=True):
                    plane[start : start + height] = result
    return IntWeight.from_codes(codes, scales, None if symmetric else zeros, bits, group_size)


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

    A few inputs of a trained layer are far larger than the rest, and they tend to meet columns that are unusually
    small or large. benchmarks/quality.py shows the effect of any change here.
    """
    norms = torch.stack([slab.float().square().sum(0) for slab in slabs]).sum(0).sqrt()
    ratio = (norms / norms.sort().values[len(norms) // 2]).nan_to_num(nan=1.0)
    return ratio.maximum(1 / ratio).clamp(max=10) ** 3


def _grouped(values: torch.Tensor, form: IntFormat) -> torch.Tensor:
    """Zero always has an exact code, so padding a short last group changes nothing."""
    size = form.group_size or form.width
    return F.pad(values, (0, -form.width % size)).float().contiguous().unflatten(-1, (-1, size))


def _quantize_slab(slab: torch.Tensor, emphasis: torch.Tensor, form: IntFormat, symmetric: bool) -> Planes:
    groups, emphasis = _grouped(slab, form), _grouped(emphasis, form)
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    high = torch.where(high == low, 1.0, high)  # any scale suits a group of zeros, so give it an ordinary one
    scales, zeros = _candidates(low, high, form, symmetric, slab.dtype)
    largest = high.maximum(-low)
    if form.bits == 8:  # clipping gains next to nothing here, so large weights count for more too
        squares = (groups / largest).square_()
        emphasis = emphasis * (squares + squares.mean(-1, keepdim=True)).sqrt_()

    def levels(steps: torch.Tensor, zero: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Code minus zero, for values that are measured in steps."""
        rounded = torch.round(steps, out=out)
        if symmetric:  # bounds that are numbers are much the faster
            return rounded.clamp_(-form.midpoint, form.midpoint - 1)
        return rounded.clamp_(min=-zero).clamp_(max=2 * form.midpoint - 1 - zero)

    # Errors are summed in steps, so that the squares of tiny or huge weights stay in range.
    errors = scales.new_empty(2, *scales.shape)
    steps, rounded = torch.empty_like(groups), torch.empty_like(groups)
    for scale, zero, even, emphasised in zip(scales, zeros, *errors, strict=True):
        torch.div(groups, scale, out=steps)
        steps -= levels(steps, zero, rounded)
        torch.linalg.vector_norm(steps, dim=-1, keepdim=True, out=even)
        torch.linalg.vector_norm(steps.mul_(emphasis), dim=-1, keepdim=True, out=emphasised)
    errors *= scales.abs() / largest
    for extreme in (low, high):  # rounding must not carry a weight out of its dtype's range
        errors.masked_fill_((levels(extreme / scales, zeros) * scales).abs() > torch.finfo(slab.dtype).max, torch.inf)

    even, emphasised = errors
    round_to_nearest = even[: -len(ZOOMS[form.bits])].amin(0)
    best = emphasised.masked_fill_(even > round_to_nearest, torch.inf).min(0, keepdim=True).indices
    scale, zero = scales.gather(0, best)[0], zeros.gather(0, best)[0]
    codes = levels(torch.div(groups, scale, out=steps), zero, rounded).add_(zero)
    return Planes(codes.flatten(-2)[:, : form.width], scale[..., 0], zero[..., 0])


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
