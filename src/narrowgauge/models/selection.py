"""Which layers of a model can be quantised, and which must be left as they are."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch

from ..nn import QuantizedLinear
from .experts import plain_activation
from .routers import is_router

HEAD = "lm_head"
TOWER = "vision_tower"  # Gemma 3's, which transformers cannot open once it is packed


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in, out]`. It is known by name, to spare importing transformers."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def check_skip(skip: str | Iterable[str]) -> list[str]:
    names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"skip is {skip!r}; it must be a module's name, several names, or () to skip nothing")
    return names


def select_layers(model: torch.nn.Module, skip: list[str]) -> list[list[str]]:
    """For each layer to quantise, every name that it has in `model`. Warns about layers that cannot be."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    skipped = _skipped(model, names, skip)
    selected, left = [], defaultdict(list)
    for module, aliases in names.items():
        if module in skipped or not is_dense_layer(model, aliases[0]):
            continue
        if reason := obstacle(module):
            left[reason].append(aliases[0])
        else:
            selected.append(aliases)
    for reason, layers in left.items():
        more = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
        warnings.warn(f"left {layers[0]}{more} unquantised: {reason}", stacklevel=3)
    return selected


def is_dense_layer(model: torch.nn.Module, name: str) -> bool:
    """A linear layer or stacked experts, other than an adapter or a router."""
    module = model.get_submodule(name)
    if isinstance(module, QuantizedLinear) or _is_adapter(name) or is_router(model, name):
        return False
    return is_linear(module) or _is_stack(name, module)


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def _is_stack(name: str, module: torch.nn.Module) -> bool:
    return name.endswith("experts") and bool(list(module.parameters(recurse=False)))


def _skipped(model: torch.nn.Module, names: dict[torch.nn.Module, list[str]], skip: list[str]) -> set[torch.nn.Module]:
    skipped = set()
    for part in skip:
        matches = {module for module, aliases in names.items() if any(f".{part}." in f".{name}." for name in aliases)}
        if not matches and part != HEAD:
            raise ValueError(f"skip holds {part!r}; it must hold names of the model's modules, such as {HEAD!r}")
        skipped |= matches
    if HEAD in skip and hasattr(model, "get_output_embeddings"):  # some architectures call it something else
        skipped.add(model.get_output_embeddings())  # type: ignore[operator]
    return skipped


def _is_adapter(name: str) -> bool:
    """LoRA's own matrices are linear layers too, and must stay trainable."""
    return ".lora_" in f".{name}"


def obstacle(layer: torch.nn.Module) -> str | None:
    if not is_linear(layer):
        if plain_activation(layer) is None:
            return "stacked experts are supported only if they are plainly gated, with no bias or transposition"
    elif type(layer) is not torch.nn.Linear and not is_conv1d(layer):
        return f"{type(layer).__name__} is a subclass of Linear, so it or its parent may need a dense weight"
    hooks = (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
    if any(hooks) or "forward" in vars(layer):
        return "a replacement would lose its hooks"
    return None
