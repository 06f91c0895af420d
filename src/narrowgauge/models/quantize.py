"""`quantize_model`: replace a model's linear layers and experts with quantised ones."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import gcd
from typing import Any, NoReturn, TypeVar

import torch

from ..formats.fp8_format import fills_blocks
from ..gemm.checks import Weight
from ..nn import QuantizedLinear
from ..nn.config import FP8Config, IntConfig, Weights, check_weights, config_for
from ..quantize.weights import check_weight
from .experts import QuantizedExperts, choose_implementation, dense_matrices, plain_activation
from .rewire import rewire
from .routers import accept_quantized_routers
from .selection import HEAD, check_skip, is_conv1d, is_linear, select_layers

Model = TypeVar("Model", bound=torch.nn.Module)
Config = IntConfig | FP8Config


def quantize_model(model: Model, *, weights: Weights = "int4", skip: str | Iterable[str] = (HEAD,)) -> Model:
    """Quantise the linear layers and experts of `model` in place, each on its own device, and return it.

    `weights` is "int4", "int8", "fp8" or a config. `skip` names modules to leave, with everything inside them.
    Bad input changes nothing. After an interruption each layer is either done or untouched, so call again to finish.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module (see load)")
    check_weights(weights)
    _refuse_foreign_quantization(getattr(model, "config", None))
    layers = select_layers(model, check_skip(skip))
    replace_layers(model, layers, choose_configs(model, layers, weights))
    accept_quantized_routers(model, weights)
    return rewire(model)


class OwnSettings(dict[str, Any]):
    """The `quantization_config` that saving leaves in a model's config."""


def _refuse_foreign_quantization(config: Any) -> None:
    settings = getattr(config, "quantization_config", None)
    if settings and not isinstance(settings, OwnSettings):
        method = dict(settings).get("quant_method", "an unnamed method")
        raise ValueError(f"the model is already quantised with {method}; open its checkpoint with narrowgauge.load")


def choose_configs(model: torch.nn.Module, layers: list[list[str]], weights: Weights) -> dict[str, Config]:
    """For each layer's first name. A preset gives experts only what transformers can read back."""
    if not layers:
        raise ValueError("model has no linear layer to quantise; it must have one that is not skipped or quantised")
    if layers == [[""]]:
        raise ValueError("model is a single layer; it must contain layers (see QuantizedLinear.from_linear)")
    shapes, stacks = {}, []
    for name, *_ in layers:
        layer: Any = model.get_submodule(name)
        if is_linear(layer):
            shapes[name] = dense_weight(layer).shape
        else:  # one format for all three matrices
            shapes[name] = torch.Size([gcd(*layer.down_proj.shape[1:])] * 2)
            stacks.append(name)
    configs = {name: config_for(weights, shape) for name, shape in shapes.items()}
    if weights == "fp8" and not all(map(fills_blocks, shapes.values())):
        configs |= dict.fromkeys(stacks, FP8Config(block=(1, None)))
    return configs


def replace_layers(
    model: torch.nn.Module, layers: list[list[str]], configs: dict[str, Config], device: torch.device | None = None
) -> None:
    """With a `device`, each matrix is moved there just before it is quantised."""
    tied = _group_by_weight(model, layers)
    for (name, *_), *_ in tied:
        for key, dense in _dense_weights(model.get_submodule(name)).items():
            check_weight(dense, f"{name}.{key}")
    adopt(model, [name for names in layers for name in names])
    for group in tied:  # only names are held, so that each dense weight is freed as soon as it is replaced
        _replace(model, group, lambda dense, name=group[0][0]: configs[name].quantize(dense.to(device)))
    choose_implementation(model)


def _replace(model: torch.nn.Module, layers: list[list[str]], quantize: Callable[..., Weight]) -> None:
    old: Any = model.get_submodule(layers[0][0])
    if is_linear(old):
        weight = quantize(dense_weight(old))
        for names in layers:
            install(model, names, weight)
    else:
        matrices = (map(quantize, three) for three in dense_matrices(old.gate_up_proj, old.down_proj))
        install(model, layers[0], QuantizedExperts.from_matrices(matrices, plain_activation(old)))


def install(model: torch.nn.Module, names: list[str], new: Any) -> None:
    """`new` is a module, or the weight for a linear layer."""
    old: Any = model.get_submodule(names[0])
    if not isinstance(new, torch.nn.Module):
        new = QuantizedLinear(new, old.bias)
        if is_conv1d(old):
            new.was_conv1d = True
    for name in names:
        model.set_submodule(name, new.train(old.training))


def dense_weight(layer: Any) -> torch.Tensor:
    return layer.weight.detach().T if is_conv1d(layer) else layer.weight.detach()


def _dense_weights(layer: torch.nn.Module) -> dict[str, Any]:
    return {"weight": dense_weight(layer)} if is_linear(layer) else dict(layer.named_parameters())


def _group_by_weight(model: torch.nn.Module, layers: list[list[str]]) -> list[list[list[str]]]:
    """Layers that share a weight go on sharing it."""
    groups = defaultdict(list)
    for names in layers:
        layer = model.get_submodule(names[0])
        groups[id(layer.weight if is_linear(layer) else layer), is_conv1d(layer)].append(names)
    return list(groups.values())


def adopt(model: torch.nn.Module, layers: list[str]) -> None:
    """Have transformers save these layers through us, and stop it from tying dense weights back into them."""
    module: Any
    for prefix, module in model.named_modules():
        if "all_tied_weights_keys" not in vars(module):  # not a PreTrainedModel
            continue
        start = f"{prefix}." if prefix else ""
        if inside := {f"{name.removeprefix(start)}.weight" for name in layers if name.startswith(start)}:
            from .saving import attach

            attach(module)
            ties = module.get_expanded_tied_weights_keys()
            module._tied_weights_keys = {key: source for key, source in ties.items() if not inside & {key, source}}
            for key, source in list(module.all_tied_weights_keys.items()):
                if inside & {key, source}:
                    del module.all_tied_weights_keys[key]


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """Older pickles of models name this function as their `save_pretrained`, so it must stay here."""
    raise NotImplementedError("this model is from an older pickle; load its state_dict() into a new one to save it")
