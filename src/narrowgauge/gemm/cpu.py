"""`linear` where there is no NVIDIA GPU."""

from collections.abc import Callable

import torch

from ..formats import cpu_layout
from ..formats.int_format import IntFormat, Planes
from ..formats.int_weight import IntWeight
from .epilogue import Epilogue
from .slabs import apply_by_group, slab_product

PACKED_ROWS = 64  # with more, decoding and an fp32 product are faster (on two AVX2 cores)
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
            return result if out is None else out.copy_(result)
        return epilogue.finish(_decoded_product(rows, weight.packed, form).view(*shape), bias, residual, out, dtype)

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
    def decode(start: int, stop: int) -> torch.Tensor:
        values = cpu_layout.signed_rows(packed, form, start, stop).float()
        if packed.zeros is not None:
            zeros = cpu_layout.group_view(packed.zeros, form)[start:stop].float() - form.midpoint
            apply_by_group(torch.Tensor.sub_, values, zeros, form.group_size)
        if form.group_size is not None:
            scales = cpu_layout.group_view(packed.scales, form)[start:stop].float()
            apply_by_group(torch.Tensor.mul_, values, scales, form.group_size)
        return values

    product = slab_product(x, form.out_features, decode)
    return product.mul_(packed.scales) if form.group_size is None else product
