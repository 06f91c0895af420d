"""MLA's up-projections, absorbed: applied to the queries and the result, so that cached latents stay as they are."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..formats.fp8_format import BLOCK, scales_shape
from ..formats.fp8_tensor import FP8Tensor
from ..gemm.checks import Weight
from ..gemm.fp8.api import matmul
from ..quantize.fp8.api import WEIGHT_BLOCK, quantize_fp8

Matrices = torch.Tensor | FP8Tensor  # [heads, out, in]


class Absorbed(NamedTuple):
    keys: Matrices  # from a query's unrotated channels to the latent's
    values: Matrices  # from the latent's to a value's

    def queries(self, q: torch.Tensor) -> torch.Tensor:
        """From `[batch, new, heads, dim]` to queries for the latents. The rotated channels stay last."""
        _, rank, unrotated = self.keys.shape
        result = q.new_empty(*q.shape[:-1], rank + q.shape[-1] - unrotated)
        _multiply_heads(q[..., :unrotated], self.keys, result[..., :rank])
        result[..., rank:] = q[..., unrotated:]
        return result

    def result(self, mixed: torch.Tensor) -> torch.Tensor:
        result = mixed.new_empty(*mixed.shape[:-1], self.values.shape[1])
        _multiply_heads(mixed, self.values, result)
        return result


class UpProjection(NamedTuple):
    """A layer's two ways to apply it."""

    expand: Callable[..., tuple[torch.Tensor, torch.Tensor]]  # latents and tails to keys and values, heads on axis 1
    absorb: Callable[[], Absorbed | None]  # None if it is more than a matrix


def absorb(weight: Weight | torch.Tensor, heads: int, value_dim: int, dtype: torch.dtype) -> Absorbed:
    """Each head has its keys' rows of `weight`, then its values'. A dense weight of this `dtype` is only viewed."""
    unrotated = weight.shape[0] // heads - value_dim
    if isinstance(weight, FP8Tensor) and weight.block[0] != 1 and unrotated % BLOCK == value_dim % BLOCK == 0:
        scales = weight.scales.expand(scales_shape(weight.shape, WEIGHT_BLOCK))
        data, scales = (plane.unflatten(0, (heads, -1)) for plane in (weight.data, scales))
        stack = FP8Tensor.unchecked(data, scales, WEIGHT_BLOCK, weight.prepared)
        # Square blocks survive a transposition. Preparing makes the rows dense again, as the kernels need them.
        keys = stack[:, :unrotated]
        return Absorbed(FP8Tensor(keys.data.mT, keys.scales.mT, WEIGHT_BLOCK).prepare(), stack[:, unrotated:])
    dense = weight.to(dtype) if isinstance(weight, torch.Tensor) else weight.dequantize(dtype)
    dense = dense.unflatten(0, (heads, -1))
    return Absorbed(dense[:, :unrotated].mT, dense[:, unrotated:])


def _multiply_heads(x: torch.Tensor, matrices: Matrices, out: torch.Tensor) -> None:
    """One batched product, from `[batch, new, heads, in]` to `[batch, new, heads, out]`."""
    x, out = x.flatten(0, 1).transpose(0, 1), out.view(-1, *out.shape[2:]).transpose(0, 1)
    if isinstance(matrices, FP8Tensor):
        matmul(quantize_fp8(x), matrices, out=out)
    else:
        torch.bmm(x, matrices.mT, out=out)
