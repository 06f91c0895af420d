"""An FP8 layer's tensors: DeepSeek's layout for blocks of 128 x 128, and else compressed-tensors' `float-quantized`."""

from collections.abc import Mapping

import torch

from .fp8_format import BLOCK, SCALE_DTYPES, Block, scales_shape
from .fp8_tensor import FP8Tensor
from .stored import fetch

KEYS = ("weight", "weight_scale_inv", "weight_scale")  # both kinds of scale multiply


def write(weight: FP8Tensor) -> dict[str, torch.Tensor]:
    name = "weight_scale_inv" if weight.block == (BLOCK, BLOCK) else "weight_scale"
    scales = weight.scales.reshape(1) if weight.block == (None, None) else weight.scales
    # Copies, because safetensors refuses tensors that share memory, as tied layers' would.
    return {key: t.clone(memory_format=torch.contiguous_format) for key, t in (("weight", weight.data), (name, scales))}


def read(tensors: Mapping[str, torch.Tensor], like: FP8Tensor) -> FP8Tensor:
    """Read a weight with the shape and dtype of `like`. The scales' shape gives its blocks."""
    data = fetch(tensors, "weight", tuple(like.shape), (like.dtype,))
    name, block = ("weight_scale", like.block) if "weight_scale" in tensors else ("weight_scale_inv", (BLOCK, BLOCK))
    if name == "weight_scale":
        if tensors[name].shape in ((), (1,)):
            tensors, block = {name: tensors[name].reshape(1, 1)}, (None, None)
        blocks: list[Block] = [block, (1, None), (1, BLOCK), (BLOCK, BLOCK)]
        block = next((one for one in blocks if scales_shape(data.shape, one) == tensors[name].shape), block)
    return FP8Tensor(data, fetch(tensors, name, scales_shape(data.shape, block), SCALE_DTYPES), block).prepare()
