"""`linear` where there is no NVIDIA GPU."""

from collections.abc import Callable
from functools import cache

import torch

from ..formats import cpu_layout
from ..formats.int_format import IntFormat, Planes
from ..formats.int_weight import IntWeight
from .epilogue import Epilogue

PACKED_ROWS = 64  # with more, decoding and an fp32 product are faster (on two AVX2 cores)
SLAB = 1 << 22  # weights decoded at once: 16 MB, which stays in the last cache
Optional = torch.Tensor | None


def plan(
    x: torch.Tensor,
    weight: IntWeight,
    bias: Optional,
    residual: Optional,
    epilogue: Epilogue,
    dtype: torch.dtype,
) -> Callable[[torch.Tensor, IntWeight, Optional, Optional, Optional], torch.Tensor]:
    """What to run for checked arguments of these kinds. The result has `dtype`."""
    form = weight.form
    shape = (*x.shape[:-1], form.out_features)
    # The packed products round to bf16, so anything that followed them would round twice.
    plain = bias is None and residual is None and epilogue.affine and dtype is torch.bfloat16
    packed_product = plain and _has_packed_product(x, weight.packed, form)

    def run(x: torch.Tensor, weight: IntWeight, bias: Optional, residual: Optional, out: Optional) -> torch.Tensor:
        if weight.columns is not None:
            x = x.index_select(-1, weight.columns)
        rows = x.reshape(-1, form.width)
        if packed_product:
            result = _packed_product(rows, weight.packed, form).view(*shape)
        else:
            product = _decoded_product(rows, weight.packed, form).view(*shape)
            result = epilogue.apply(product, bias, residual).to(dtype).contiguous()
        return result if out is None else out.copy_(result)

    return run


def _has_packed_product(x: torch.Tensor, packed: Planes, form: IntFormat) -> bool:
    """PyTorch vectorises these for bf16 alone. It checks no size against its vectors, and indexes in 32 bits."""
    if not (x.is_cpu and packed.scales.dtype is torch.bfloat16 and packed.zeros is None):
        return False
    if not 0 < x.shape[:-1].numel() <= PACKED_ROWS or form.out_features * form.width >= 1 << 31:
        return False
    if form.bits == 8:
        return form.group_size is None and form.width % 16 == 0
    return form.width % (form.group_size or 32) == 0 and cpu_layout.tile_rows(form) == cpu_layout.kernel_tile_rows()


def _packed_product(x: torch.Tensor, packed: Planes, form: IntFormat) -> torch.Tensor:
    if not x.is_contiguous() or x.data_ptr() % 32:  # they use aligned loads
        x = x.clone(memory_format=torch.contiguous_format)
    if form.bits == 8:
        return torch._weight_int8pack_mm(x, packed.codes, packed.scales)
    size = form.group_size or 32
    scales = packed.scales if form.group_size else packed.scales.expand(form.width // size, -1)
    # Widening puts an offset of zero after each scale. Storing those would add up to a ninth to the weight.
    pairs = scales.view(torch.uint16).int().view(torch.bfloat16).view(-1, form.out_features, 2)
    return torch._weight_int4pack_mm_for_cpu(x, packed.codes.view(form.out_features, -1), size, pairs)


def _decoded_product(x: torch.Tensor, packed: Planes, form: IntFormat) -> torch.Tensor:
    product = x.new_empty(len(x), form.out_features, dtype=torch.float32)
    # `mm` takes MKL, which is up to five times slower on AMD's processors.
    onednn = x.is_cpu and len(x) > 0 and torch.backends.mkldnn.enabled and _has_onednn()
    x = _padded(x).float().contiguous() if onednn else x.float()
    height = max(SLAB // form.width // 64, 1) * 64
    for start in range(0, form.out_features, height):
        stop = min(start + height, form.out_features)
        values = cpu_layout.signed_rows(packed, form, start, stop).float()
        if packed.zeros is not None:
            zeros = cpu_layout.group_view(packed.zeros, form)[start:stop].float() - form.midpoint
            _apply_by_group(torch.Tensor.sub_, values, zeros, form)
        if form.group_size is not None:
            _apply_by_group(
                torch.Tensor.mul_, values, cpu_layout.group_view(packed.scales, form)[start:stop].float(), form
            )
        if onednn:
            slab = torch.ops.mkldnn._linear_pointwise.default(x, values, None, "none", [], "")
            product[:, start:stop] = slab[: len(product)]
        else:
            torch.mm(x, values.T, out=product[:, start:stop])  # with out=, autocast leaves it in fp32
    return product.mul_(packed.scales) if form.group_size is None else product


def _padded(x: torch.Tensor) -> torch.Tensor:
    """To one of eight heights between powers of two, because oneDNN keeps code and buffers for each that it meets."""
    extra = -len(x) % (1 << max(len(x).bit_length() - 4, 0))
    return torch.nn.functional.pad(x, (0, 0, 0, extra)) if extra else x


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _apply_by_group(
    update: Callable[[torch.Tensor, torch.Tensor], object],
    values: torch.Tensor,
    per_group: torch.Tensor,
    form: IntFormat,
) -> None:
    """Update `[rows, width]` in place from `[rows, groups]`, without spreading that into a tensor as large."""
    size = form.group_size or form.width
    whole = form.width // size
    update(values[:, : whole * size].unflatten(1, (whole, size)), per_group[:, :whole, None])
    if form.width % size:
        update(values[:, whole * size :], per_group[:, whole:])
