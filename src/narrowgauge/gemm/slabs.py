"""An fp32 product with a weight that is decoded a few rows at a time, for devices without kernels of ours."""

from collections.abc import Callable
from functools import cache

import torch

SLAB = 1 << 22  # weights decoded at once: 16 MB, which stays in the last cache


def slab_product(x: torch.Tensor, height: int, decode: Callable[[int, int], torch.Tensor]) -> torch.Tensor:
    """`decode` gives the weight's rows from a start, which is a multiple of 128, to a stop."""
    product = x.new_empty(len(x), height, dtype=torch.float32)
    # `mm` takes MKL, which is up to five times slower on AMD's processors.
    onednn = x.is_cpu and x.numel() > 0 and torch.backends.mkldnn.enabled and _has_onednn()
    x = _padded(x).float().contiguous() if onednn else x.float()
    step = max(SLAB // max(x.shape[1], 1) // 128, 1) * 128
    for start in range(0, height, step):
        stop = min(start + step, height)
        values = decode(start, stop)
        if onednn:
            slab = torch.ops.mkldnn._linear_pointwise.default(x, values, None, "none", [], "")
            product[:, start:stop] = slab[: len(product)]
        else:
            torch.mm(x, values.T, out=product[:, start:stop])  # with out=, autocast leaves it in fp32
    return product


def _padded(x: torch.Tensor) -> torch.Tensor:
    """To one of eight heights between powers of two, because oneDNN keeps code and buffers for each that it meets."""
    extra = -len(x) % (1 << max(len(x).bit_length() - 4, 0))
    return torch.nn.functional.pad(x, (0, 0, 0, extra)) if extra else x


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def apply_by_group(
    update: Callable[[torch.Tensor, torch.Tensor], object],
    values: torch.Tensor,
    per_group: torch.Tensor,
    group_size: int | None,
) -> None:
    """Update `[rows, width]` in place from `[rows, groups]`, without spreading that into a tensor as large."""
    size = group_size or max(values.shape[1], 1)
    whole, rest = divmod(values.shape[1], size)
    update(values[:, : whole * size].unflatten(1, (whole, size)), per_group[:, :whole, None])
    if rest:
        update(values[:, whole * size :], per_group[:, whole:])
