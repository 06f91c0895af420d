"""Reads a transformers model as a `Decoder`, or says what keeps it off the fast path."""

from dataclasses import dataclass
from typing import Any

import torch

from ..attention.rope import Rope
from ..decoder.engine import Decoder
from ..decoder.layers import Attention, Gated, Layer
from ..decoder.norms import MOST_EXPERTS, Norm, Router
from ..decoder.products import Affine, Experts
from ..decoder.step import Sight
from ..decoder.store import Form
from ..formats.int_format import FLOATS
from ..nn import QuantizedLinear
from ..nn.joined import JoinedLinear, join_of
from .experts import ACTIVATIONS, QuantizedExperts
from .families import JOINS, Family, family_of

PLAIN_LINEARS = (torch.nn.Linear, QuantizedLinear, JoinedLinear)
CHANGING_ROPES = ("dynamic", "longrope")


class Obstacle(Exception):
    """Its text completes "generate takes the ordinary loop, because of"."""


def has_hooks(module: Any, harmless: Any = None) -> bool:
    """transformers leaves hooks that act only when its outputs are asked for."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(hook is not harmless and getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)


def check_causal(attention: Any) -> None:
    causal = attention.is_causal and getattr(attention.config, "is_causal", True)
    if not causal or (attention.training and attention.attention_dropout):
        raise Obstacle("attention that is not causal, or has dropout")


@dataclass(frozen=True)
class _Tables:
    rotary: Any
    layer_type: tuple[str, ...]  # if each has its own

    def __call__(self, positions: torch.Tensor) -> Rope:
        both = self.rotary(positions[:1].float(), positions[None], *self.layer_type)
        return Rope(*(table[0, :, : table.shape[2] // 2].contiguous() for table in both))


class _Reader:
    def __init__(self, model: Any, family: Family) -> None:
        self.family, self.base = family, model.get_decoder()
        embedding = self.base.embed_tokens.weight
        self.dtype, self.device = embedding.dtype, embedding.device
        self.rope_kinds: list[tuple[str, ...]] = []

    def own(self, module: Any, *endings: str) -> Any:
        kind = type(module)
        if kind.__module__ != type(self.base).__module__ or not kind.__name__.endswith(endings):
            raise Obstacle(f"a {kind.__name__} in the place of the model's own {endings[0]}")
        return module

    def tensor(self, parameter: Any) -> torch.Tensor:
        if type(parameter) is not torch.nn.Parameter or (parameter.dtype, parameter.device) != (
            self.dtype,
            self.device,
        ):
            raise Obstacle("parameters of several kinds, dtypes or devices")
        if not parameter.is_contiguous() or (parameter.is_cuda and parameter.data_ptr() % 16):
            raise Obstacle("a parameter that is strided or misaligned")
        return parameter.data

    def norm(self, module: Any) -> Norm:
        self.own(module, "RMSNorm")
        eps = module.eps if self.family.norm_offset else module.variance_epsilon
        return Norm(self.tensor(module.weight), eps, self.family.norm_offset)

    def linears(self, parent: Any, *names: str) -> tuple[Affine, ...]:
        layers = [parent._modules[name] for name in names]
        for layer in layers:
            if type(layer) not in PLAIN_LINEARS:
                raise Obstacle(f"a linear layer of {type(layer).__module__}, such as an adapter")
        biases = [None if layer.bias is None else self.tensor(layer.bias) for layer in layers]
        if join := join_of(layers):
            parts = [Affine(join.weight, join.kept_bias())]
        else:
            for layer in layers:
                if isinstance(layer, JoinedLinear):  # the rest of its join is gone
                    layer.weight = layer.weight
            weights = [
                layer.weight if isinstance(layer, QuantizedLinear) else self.tensor(layer.weight) for layer in layers
            ]
            parts = list(map(Affine, weights, biases))
        if any(part.weight.device != self.device for part in parts):
            raise Obstacle("layers on several devices")
        return tuple(parts)

    def attention(self, module: Any, rope_types: Any) -> Attention:
        config, dim = self.own(module, "Attention").config, module.head_dim
        check_causal(module)
        if dim % 16 or dim > 256:
            raise Obstacle(f"a head size of {dim}")
        kind = (module.layer_type,) if isinstance(rope_types, dict) else ()
        if (rope_type := rope_types[kind[0]] if kind else rope_types) in CHANGING_ROPES:
            raise Obstacle(f"{rope_type} RoPE, whose frequencies change with the length")
        if kind not in self.rope_kinds:
            self.rope_kinds.append(kind)
        window = None if self.family.prefix == "Llama" else vars(module).get("sliding_window", config.sliding_window)
        queries, keys = (module._modules[name].out_features // dim for name in ("q_proj", "k_proj"))
        return Attention(
            qkv=self.linears(module, *JOINS["self_attn"]),
            out=self.linears(module, "o_proj"),
            heads=(queries, keys, keys),
            norms=(self.norm(module.q_norm), self.norm(module.k_norm)) if "q_norm" in module._modules else None,
            sight=Sight(module.scaling, window, module.attn_logit_softcapping if self.family.caps_attention else None),
            rope=self.rope_kinds.index(kind),
        )

    def mlp(self, module: Any) -> Gated | Experts:
        if "experts" not in self.own(module, "MLP", "SparseMoeBlock")._modules:
            if (activation := ACTIVATIONS.get(type(module.act_fn).__name__)) is None:
                raise Obstacle(f"the activation {type(module.act_fn).__name__}")
            return Gated(self.linears(module, *JOINS["mlp"]), self.linears(module, "down_proj"), activation)
        experts, gate = module.experts, self.own(module.gate, "TopKRouter")
        if type(experts) is not QuantizedExperts or experts.down_proj.device != self.device:
            raise Obstacle("experts that are not quantised, or are on another device")
        if len(gate.weight) > MOST_EXPERTS or (module.training and getattr(module, "jitter_noise", 0)):
            raise Obstacle(f"a router with noise, or with over {MOST_EXPERTS} experts")
        router = Router(self.tensor(gate.weight), gate.top_k, bool(getattr(gate, "norm_topk_prob", True)))
        return Experts(router, experts.gate_up_proj, experts.down_proj, experts.activation or "identity")

    def layer(self, module: Any) -> Layer:
        attention = self.attention(self.own(module, "DecoderLayer").self_attn, self.base.rotary_emb.rope_type)
        first, second = self.norm(module.input_layernorm), self.norm(module.post_attention_layernorm)
        if not self.family.sandwich:
            return Layer(attention, self.mlp(module.mlp), (first, second), None)
        third, fourth = self.norm(module.pre_feedforward_layernorm), self.norm(module.post_feedforward_layernorm)
        return Layer(attention, self.mlp(module.mlp), (first, third), (second, fourth))


def _check_untouched(model: Any) -> None:
    """The fused pass calls no module, so it would miss whatever was added to one."""
    for module in list(model.modules())[1:]:
        if has_hooks(module):
            raise Obstacle(f"a hook on a {type(module).__name__}")
        if "forward" in vars(module):
            raise Obstacle(f"a {type(module).__name__} whose forward was replaced")


def check_dtype(dtype: torch.dtype, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda") or dtype not in (FLOATS[:2] if device.type == "cuda" else FLOATS):
        raise Obstacle(f"{dtype} on {device}")


def describe(model: Any) -> Decoder:
    _check_untouched(model)
    family = family_of(model)
    assert family is not None
    reader = _Reader(model, family)
    base, dtype, device = reader.base, reader.dtype, reader.device
    check_dtype(dtype, device)
    if not isinstance(base.embed_tokens, torch.nn.Embedding) or base.config.hidden_size % 8:
        raise Obstacle("an embedding of another class, or one whose size is no multiple of 8")
    layers = tuple(map(reader.layer, list(base.layers)[: base.config.num_hidden_layers]))
    return Decoder(
        embed=base.embed_tokens,
        layers=layers,
        norm=reader.norm(base.norm),
        head=reader.linears(model, "lm_head"),
        softcap=getattr(model.config, "final_logit_softcapping", None),
        ropes=tuple(_Tables(base.rotary_emb, kind) for kind in reader.rope_kinds),
        form=Form(len(layers), layers[0].attention.heads[1], base.layers[0].self_attn.head_dim, dtype, device),
    )
