"""`quantize_model`: replace a model's linear layers with quantised ones."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch

from ..nn import QuantizedLinear
from ..nn.config import Weights, check_weights, config_for
from ..quantize.weights import check_weight
from .experts import QuantizedExperts, choose_implementation, dense_matrices, plain_activation
from .rewire import rewire
from .selection import HEAD, check_skip, is_conv1d, is_linear, select_layers

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_model(model: Model, *, weights: Weights = "int4", skip: str | Iterable[str] = (HEAD,)) -> Model:
    """Quantise the linear layers of `model` in place, each on its own device, and return it.

    `weights` is "int4", "int8", "fp8" or a config. `skip` names modules to leave, with everything inside them.
    Bad input changes nothing. After an interruption each layer is either done or untouched, so call again to finish.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module (see load)")
    check_weights(weights)
    refuse_foreign_quantization(getattr(model, "config", None))
    replace_layers(model, weights, check_skip(skip))
    return rewire(model)


def refuse_foreign_quantization(config: Any) -> None:
    if settings := getattr(config, "quantization_config", None):
        method = dict(settings).get("quant_method", "an unnamed method")
        raise ValueError(f"the model is already quantised with {method}; only unquantised models are supported")


def replace_layers(
    model: torch.nn.Module,
    weights: Weights,
    skip: list[str],
    device: torch.device | None = None,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> None:
    """With a `device`, each weight is moved there just before it is quantised."""
    tied = _group_by_weight(model, select_layers(model, skip))
    if not tied:
        raise ValueError("model has no linear layer to quantise; it must have one that is not skipped or quantised")
    if tied == [[[""]]]:
        raise ValueError("model is a single layer; it must contain layers (see QuantizedLinear.from_linear)")
    for layers in tied:
        name = layers[0][0]
        for key, dense in _dense_weights(model.get_submodule(name)).items():
            check_weight(dense, f"{name}.{key}")
    _guard_transformers(model, {f"{name}.weight" for layers in tied for names in layers for name in names})
    # Only names are held, so that each dense weight is freed as soon as it is replaced.
    for layers in progress(tied):
        _replace(model, layers, lambda dense: config_for(weights, dense.shape).quantize(dense.to(device)))
    choose_implementation(model)


def _replace(model: torch.nn.Module, layers: list[list[str]], quantize: Callable[[torch.Tensor], Any]) -> None:
    weight = None
    for names in layers:
        old: Any = model.get_submodule(names[0])
        new: torch.nn.Module
        if is_linear(old):
            weight = weight or quantize(_dense_weights(old)["weight"])
            new = QuantizedLinear(weight, old.bias)
        else:
            matrices = (map(quantize, three) for three in dense_matrices(old.gate_up_proj, old.down_proj))
            new = QuantizedExperts.from_matrices(matrices, plain_activation(old))
        for name in names:
            model.set_submodule(name, new.train(old.training))


def _dense_weights(layer: Any) -> dict[str, torch.Tensor]:
    if not is_linear(layer):
        return dict(layer.named_parameters())
    return {"weight": layer.weight.detach().T if is_conv1d(layer) else layer.weight.detach()}


def _group_by_weight(model: torch.nn.Module, layers: list[list[str]]) -> list[list[list[str]]]:
    """Layers that share a weight go on sharing it."""
    groups = defaultdict(list)
    for names in layers:
        layer = model.get_submodule(names[0])
        groups[id(layer.weight if is_linear(layer) else layer), is_conv1d(layer)].append(names)
    return list(groups.values())


def _guard_transformers(model: torch.nn.Module, replaced: set[str]) -> None:
    """Stop transformers from saving the quantised layers, or tying dense weights back into them."""
    module: Any
    for prefix, module in model.named_modules():
        if "all_tied_weights_keys" not in vars(module):  # not a PreTrainedModel
            continue
        start = f"{prefix}." if prefix else ""
        inside = {name.removeprefix(start) for name in replaced if name.startswith(start)}
        if inside:
            module.save_pretrained = _refuse_to_save
            ties = module.get_expanded_tied_weights_keys()
            module._tied_weights_keys = {key: source for key, source in ties.items() if not inside & {key, source}}
            for key, source in list(module.all_tied_weights_keys.items()):
                if inside & {key, source}:
                    del module.all_tied_weights_keys[key]


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained cannot write a quantised model, because transformers would reload it with random weights; "
        "save its state_dict() instead"
    )
