"""Give a transformers model the fast path, if its architecture has one.

Its modules become instances of subclasses of their own classes, under the same names, and keep their state.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import torch

from ..nn import QuantizedLinear
from ..nn.joined import JoinedLinear, join_layers, join_of
from .families import FAMILIES, JOINS, family_of
from .heap import trim_heap

Model = TypeVar("Model", bound=torch.nn.Module)


def rewire(model: Model) -> Model:
    """Give `model` the fast path in place, as `load` does. It may be called again, after layers have changed."""
    if (family := family_of(model)) is None:
        return model
    from . import attention, generation, latent

    vars(model).pop(generation.ENGINE, None)
    first = _extend(model, _model_methods)
    attention.register()
    anything: Any = model
    base, own = anything.get_decoder(), "sdpa" if anything._supports_sdpa else "eager"
    if first and base.config._attn_implementation == own:  # any other was asked for
        base.config._attn_implementation = attention.IMPLEMENTATION
    if family.latent:
        for block in base.layers:
            if hasattr(block.self_attn, "expand_kv"):
                _extend(block.self_attn, latent.overrides)
        return model
    # Joining a layer or a weight that is used twice would end its sharing.
    plain = [layer for _, layer in model.named_modules(remove_duplicate=False) if type(layer) is QuantizedLinear]
    uses = Counter(id(layer.weight) for layer in plain)
    shared = {layer for layer in plain if uses[id(layer.weight)] > 1}
    for block in base.layers:
        for name, names in JOINS.items():
            parent = getattr(block, name, None)
            layers = [getattr(parent, child, None) for child in names]
            if shared.isdisjoint(layers) and not join_of(layers):
                join_layers(layers)
                trim_heap()
            if isinstance(layers[0], JoinedLinear):
                _extend(parent, _sharing_methods)
    return model


def _extend(module: Any, methods: Callable[[Any], dict[str, Any]]) -> bool:
    """Whether it had not been yet."""
    if plain := "_narrowgauge_base" not in vars(type(module)):
        module.__class__ = _subclass(module.__class__, methods)
    return plain


@cache
def _subclass(base: Any, methods: Callable[[Any], dict[str, Any]]) -> type:
    def reduce(module: Any, protocol: Any) -> tuple[Any, ...]:
        """Copies and pickles start as the original class."""
        return object.__new__, (base,), module.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), names | {"_narrowgauge_base": base, "__reduce_ex__": reduce} | methods(base))


def _sharing_methods(base: Any) -> dict[str, Any]:
    """Within the forward pass of attention or an MLP, its joined layers share one product."""

    @wraps(base.forward)
    def forward(module: Any, *inputs: Any, **options: Any) -> Any:
        first = module.q_proj if hasattr(module, "q_proj") else module.gate_proj
        first = getattr(first, "base_layer", first)  # inside an adapter
        if not isinstance(first, JoinedLinear):
            return base.forward(module, *inputs, **options)
        join = first.join
        join.sharing = []
        try:
            return base.forward(module, *inputs, **options)
        finally:
            join.sharing = None

    return {"forward": forward}


def _model_methods(base: Any) -> dict[str, Any]:
    from . import generation

    def rejoining(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run(model: Any, *arguments: Any, **options: Any) -> Any:
            vars(model).pop(generation.ENGINE, None)
            result = method(model, *arguments, **options)
            rewire(model)
            return result

        return run

    def reduce(model: Any, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in model.__getstate__().items() if name != generation.ENGINE}
        return unpickled, (base,), state

    changes = {name: rejoining(getattr(base, name)) for name in ("_apply", "load_state_dict", "__setstate__")}
    latent = any(family.latent and base.__name__ == f"{family.prefix}ForCausalLM" for family in FAMILIES.values())
    return (generation.latent_overrides if latent else generation.overrides)(base) | changes | {"__reduce_ex__": reduce}


def unpickled(base: Any) -> Any:
    """Pickles of models name this function, so it must stay here."""
    return object.__new__(_subclass(base, _model_methods))
