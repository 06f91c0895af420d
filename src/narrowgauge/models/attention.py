"""The attention implementation "narrowgauge". With any cache but ours it is transformers' SDPA."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from ..decoder.history import arrange
from ..decoder.step import Sight
from ..decoder.store import Form
from .cache import Arrival
from .experts import IMPLEMENTATION
from .latent import up_projection


def _caps(config: Any) -> bool:
    """SDPA cannot cap logits, so the model's own eager attention stands in."""
    return getattr(config, "attn_logit_softcapping", None) is not None


def make_mask(*, config: Any = None, attention_mask: torch.Tensor | None = None, **options: Any) -> Any:
    """transformers hands attention nothing but this, so the padding travels on it."""
    mask = (eager_mask if _caps(config) else sdpa_mask)(config=config, attention_mask=attention_mask, **options)
    if mask is not None and not torch.compiler.is_compiling():
        mask.padding = attention_mask
    return mask


def attend(module: Any, query: torch.Tensor, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    if not isinstance(key, Arrival):
        eager = _caps(getattr(module, "config", None))
        function = sys.modules[type(module).__module__].eager_attention_forward if eager else sdpa_attention_forward
        return function(module, query, key, value, attention_mask, **options)
    return _attend_to_cache(module, query, key, attention_mask, options), None


class _WithoutGradient(torch.autograd.Function):
    """Inference often runs with gradients on, so it is only the backward pass that raises."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., torch.Tensor], *arguments: Any) -> Any:
        return function(*arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> NoReturn:
        raise NotImplementedError("narrowgauge's cache has no gradients; train with no cache, or with a DynamicCache")


@torch.compiler.disable
def _attend_to_cache(module: Any, query: torch.Tensor, arrival: Arrival, mask: Any, options: Any) -> torch.Tensor:
    cache, layer, k, v = arrival
    if mask is not None and not hasattr(mask, "padding"):
        raise ValueError("attention_mask has 4 axes; with narrowgauge's cache it must be [batch, tokens]")
    if options.get("dropout") or not module.is_causal:
        raise ValueError("attention has dropout or is not causal; narrowgauge's cache serves neither")
    if layer == 0:
        (batch, heads, new, dim), padding = k.shape, None if mask is None else mask.padding
        form = Form(len(cache), heads, dim, k.dtype, k.device)
        if cache.latent:
            form = form._replace(dim=dim + v.shape[3], latent=dim)
        cache.history.begin(cache.form(form), batch, new, padding)
    step, order, _ = cache.history.pending
    sight = Sight(options.get("scaling"), options.get("sliding_window"), options.get("softcap"))
    q, k, v = (arrange(heads.transpose(1, 2), order) for heads in (query, k, v))
    if cache.latent:
        up = up_projection(module, q.shape[2], k.dtype)
        mixed = _WithoutGradient.apply(step.attend_latent, layer, q, k, v, up, sight.scale)
    else:
        mixed = _WithoutGradient.apply(step.attend, layer, q, k, v, None, sight)
    if layer == len(cache) - 1:
        cache.history.end()
    return arrange(mixed, order, back=True)


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
