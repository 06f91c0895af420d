"""transformers' latent attention (MLA), made to leave the latents of our cache unexpanded."""

from functools import partial, wraps
from typing import Any

import torch

from ..decoder.latent import Absorbed, UpProjection, absorb
from ..formats.fp8_tensor import FP8Tensor
from ..nn import QuantizedLinear
from .cache import Arrival
from .describe import has_hooks

ABSORBED = "_narrowgauge_absorbed"


def overrides(base: Any) -> dict[str, Any]:
    """The methods of a subclass of the attention module `base`."""

    @wraps(base.expand_kv)
    def expand_kv(module: Any, latents: Any, tails: Any) -> Any:
        return (latents, tails) if isinstance(latents, Arrival) else base.expand_kv(module, latents, tails)

    @wraps(base._apply)
    def apply(module: Any, *arguments: Any, **options: Any) -> Any:
        vars(module).pop(ABSORBED, None)  # or the device that it leaves would keep this memory
        return base._apply(module, *arguments, **options)

    def state(module: Any) -> dict[str, Any]:
        return {name: value for name, value in base.__getstate__(module).items() if name != ABSORBED}

    return {"expand_kv": expand_kv, "_apply": apply, "__getstate__": state}


def up_projection(module: Any, heads: int, dtype: torch.dtype) -> UpProjection:
    return UpProjection(module.expand_kv, partial(_absorbed, module, heads, dtype))


def _is_matrix(layer: Any) -> bool:
    """Whether its weight is all there is to it, with no adapter, hook or bias."""
    dense = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
    plain = dense or type(layer) is QuantizedLinear
    return plain and layer.bias is None and not has_hooks(layer) and "forward" not in vars(layer)


def _absorbed(module: Any, heads: int, dtype: torch.dtype) -> Absorbed | None:
    """It is kept only while its weight cannot have changed."""
    source, source_dtype, absorbed = vars(module).pop(ABSORBED, (None, None, None))
    if not _is_matrix(module.kv_b_proj):
        return None
    weight = module.kv_b_proj.weight
    if isinstance(weight, torch.Tensor) or (isinstance(weight, FP8Tensor) and not weight.settled):
        return absorb(weight, heads, module.v_head_dim, dtype)
    if source is not weight or source_dtype != dtype:
        absorbed = absorb(weight, heads, module.v_head_dim, dtype)
    vars(module)[ABSORBED] = weight, dtype, absorbed
    return absorbed  # type: ignore[no-any-return]
