"""What `linear` does to the product: the options, and their PyTorch form."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda z: z,
    "identity": lambda z: z,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
# From the gradient for an activation's result, and its input, to the gradient for that input.
SLOPES: dict[str | None, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    None: lambda upstream, z: upstream,
    "identity": lambda upstream, z: upstream,
    "relu": lambda upstream, z: torch.ops.aten.threshold_backward(upstream, z, 0),
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}
COMBINES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {"add": torch.add, "mul": torch.mul}
POSTS = (None, "relu")
Optional = torch.Tensor | None


class Epilogue(NamedTuple):
    activation: str | None = None
    gated: bool = False
    combine: str = "add"
    post: str | None = None

    @property
    def affine(self) -> bool:
        return self.activation in (None, "identity") and not self.gated and self.combine == "add" and self.post is None

    def apply(self, product: torch.Tensor, bias: Optional, residual: Optional) -> torch.Tensor:
        """Finish an fp32 product, in fp32."""
        z = product if bias is None else product + bias
        if self.gated:
            gate, up = z.chunk(2, -1)
            z = ACTIVATIONS[self.activation](gate) * up
        else:
            z = ACTIVATIONS[self.activation](z)
        if residual is not None:
            z = COMBINES[self.combine](z, residual)
        return ACTIVATIONS[self.post](z)

    def finish(
        self, product: torch.Tensor, bias: Optional, residual: Optional, out: Optional, dtype: torch.dtype
    ) -> torch.Tensor:
        result = self.apply(product, bias, residual)
        return result.to(dtype).contiguous() if out is None else out.copy_(result)
