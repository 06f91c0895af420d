"""Routers stay dense, because a small error in one changes which experts a token meets."""

from typing import Any

import torch

from ..nn import QuantizedLinear
from ..nn.config import Weights, config_for


def is_router(model: torch.nn.Module, name: str) -> bool:
    parts = name.split(".")
    blocks = (".".join(parts[:at]) for at, part in enumerate(parts) if part in ("gate", "router"))
    siblings = (getattr(model.get_submodule(block), "experts", None) for block in blocks)
    return any(hasattr(experts, "down_proj") for experts in siblings)


def accept_quantized_routers(model: torch.nn.Module, weights: Weights) -> None:
    """In older state dicts, a router that is a linear layer is quantised like any other."""
    for name, layer in model.named_modules():
        if type(layer) is torch.nn.Linear and is_router(model, name):
            if "_stored_as" not in vars(layer):
                layer.register_load_state_dict_pre_hook(_dequantize)
            layer._stored_as = config_for(weights, layer.weight.shape)  # type: ignore[assignment]


def _dequantize(router: Any, state: dict[str, Any], prefix: str, metadata: Any, *reports: Any) -> None:
    if any(key.startswith(f"{prefix}weight_scale") for key in state):
        stored = QuantizedLinear(router._stored_as.quantize(torch.zeros_like(router.weight)))
        stored._load_from_state_dict(state, prefix, metadata, False, [], [], reports[-1])
        state[f"{prefix}weight"] = stored.weight.dequantize(router.weight.dtype)
