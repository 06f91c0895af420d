"""`QuantizedLinear`: a linear layer over an `IntWeight` or an `FP8Tensor`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..formats import compressed_tensors, deepseek, gptq
from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_format import count_groups
from ..formats.int_weight import IntWeight
from ..gemm.api import linear
from ..gemm.checks import Weight
from .config import Weights, config_for


class QuantizedLinear(torch.nn.Linear):
    """A frozen int4, int8 or FP8 weight and an optional bias. It is an `nn.Linear` so that adapter libraries wrap it.

    Kernels read the weight early, so it is no buffer that others could write to: every change replaces it whole.
    """

    weight: Weight  # type: ignore[assignment]

    def __init__(self, weight: Weight, bias: torch.Tensor | None = None) -> None:
        torch.nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        if not isinstance(weight, IntWeight | FP8Tensor):
            raise TypeError(
                f"weight is a {type(weight).__name__}; it must be an IntWeight or an FP8Tensor (see from_linear)"
            )
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be [out, in]")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be ({self.out_features},)")
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, bias.requires_grad)
        self.weight = weight.prepare() if isinstance(weight, FP8Tensor) else weight
        self.bias = bias  # type: ignore[assignment]

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, weights: Weights = "int4") -> QuantizedLinear:
        """Quantise `linear`'s weight and share its bias. `weights` is "int4", "int8", "fp8" or a config."""
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, QuantizedLinear):
            raise TypeError(f"linear is a {type(linear).__name__}; it must be an unquantised torch.nn.Linear")
        weight = config_for(weights, linear.weight.shape).quantize(linear.weight)
        return cls(weight, linear.bias).train(linear.training)

    @property
    def compute_dtype(self) -> torch.dtype:
        """PEFT gives adapters this dtype. It would otherwise take the weight's, and round them to FP8."""
        return torch.float32 if isinstance(self.weight, FP8Tensor) else self.weight.dtype

    def forward(self, input: torch.Tensor, **options: Any) -> torch.Tensor:
        """`options` are those of `narrowgauge.linear`, such as `activation` and `residual`."""
        return linear(autocast(input), self.weight, self.bias, **options)

    def extra_repr(self) -> str:
        weight = self.weight
        if isinstance(weight, FP8Tensor):
            return f"{super().extra_repr()}, dtype={weight.dtype}, block={weight.block}"
        return (
            f"{super().extra_repr()}, bits={weight.bits}, group_size={weight.group_size}, symmetric={weight.symmetric}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> QuantizedLinear:
        self.weight = moved(self.weight, fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        layout: Any = deepseek
        if isinstance(self.weight, IntWeight):
            layout = compressed_tensors if self.weight.group_index is None else gptq
        destination.update({prefix + name: tensor for name, tensor in layout.write(self.weight).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        layout: Any = deepseek
        if isinstance(self.weight, IntWeight):
            layout = gptq if any(prefix + name in state_dict for name in gptq.KEYS) else compressed_tensors
        tensors = {name: state_dict.pop(prefix + name) for name in layout.KEYS if prefix + name in state_dict}
        if not tensors:
            missing_keys.append(prefix + layout.KEYS[0])
        else:
            if not local_metadata.get("assign_to_params_buffers") and self.weight.device.type != "meta":
                tensors = {name: tensor.to(self.weight.device) for name, tensor in tensors.items()}
            try:
                self.weight = layout.read(tensors, self.weight)
            except ValueError as error:
                error_msgs.append(f"{prefix}{error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def autocast(x: torch.Tensor) -> torch.Tensor:
    # The public test needs the device's name, which takes longer to fetch than the rest of a layer's forward.
    if not torch._C._is_any_autocast_enabled():
        return x
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def moved(weight: Weight, fn: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
    """Follow a module's `_apply` to its device, and ignore its dtype."""
    device = fn(torch.empty(1, dtype=torch.uint8, device=weight.device)).device
    if weight.device.type == "meta" and device.type != "meta":  # only to_empty gets this far
        return _unloaded(weight, device)
    return weight.to(device)


def _unloaded(like: Weight, device: torch.device) -> Weight:
    """A weight of NaNs, so that a forgotten `load_state_dict` shows."""
    if isinstance(like, FP8Tensor):
        data = torch.full(like.shape, torch.nan, dtype=like.dtype, device=device)
        return FP8Tensor(data, torch.ones(like.scales.shape, device=device), like.block).prepare()
    *rows, width = like.shape
    scales = torch.full((*rows, count_groups(width, like.group_size)), torch.nan, dtype=like.dtype, device=device)
    zeros = None if like.symmetric else torch.zeros_like(scales, dtype=torch.uint8)
    return IntWeight.from_codes(
        scales.new_ones(like.shape, dtype=torch.uint8), scales, zeros, like.bits, like.group_size
    )
