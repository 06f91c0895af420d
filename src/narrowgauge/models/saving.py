"""Make `save_pretrained` write a quantised model as a standard checkpoint."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints.writers import writer_for
from ..gemm.checks import Weight
from ..nn import QuantizedLinear
from .expert_list import ExpertList
from .experts import IMPLEMENTATION, PROJECTIONS, QuantizedExperts
from .heap import trim_heap
from .names import alters, expert_names, reversed_renamings, saving_rules, stored_name
from .quantize import OwnSettings
from .selection import TOWER


class Saver(HfQuantizer):
    """transformers asks a model's `hf_quantizer` for the tensors to save, just before it writes the config."""

    is_trainable = is_compileable = True

    def __init__(self, model: Any) -> None:
        super().__init__(QuantizationConfigMixin(IMPLEMENTATION))
        self.expert_names = expert_names(model)
        self.consumes = False  # whether to drop each layer once it is encoded, which leaves the model useless

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        untied = isinstance(model.get_output_embeddings(), QuantizedLinear)
        try:
            state, settings = self._encode(model)
        except ValueError as error:
            raise ValueError(f"save_pretrained cannot write this model: {error}; save its state_dict()") from error
        model.config.quantization_config = OwnSettings(settings)
        if untied:  # or the embedding would replace the output layer
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        return state, {}

    def _encode(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        writer = writer_for(_weights(model), any(hasattr(module, "was_conv1d") for module in model.modules()))
        renamings = reversed_renamings(model._weight_conversions)
        state: dict[str, torch.Tensor] = {}
        dense: list[str] = []
        of_experts: list[str] = []
        for name in [name for name, _ in model.named_modules(remove_duplicate=False)]:
            module = model.get_submodule(name)
            for path, layer, is_expert in self._layers(model, name):
                if not isinstance(layer, QuantizedLinear):
                    layer._save_to_state_dict(state, f"{path}." if path else "", False)
                    if _is_dense_layer(layer):
                        dense += dict.fromkeys((path, stored_name(renamings, path)))
                    continue
                if any(alters(rule, f"{path}.weight") for rule in model._weight_conversions):
                    raise ValueError(f"transformers rearranges {path} as it loads it, which it cannot do to codes")
                tensors, scheme = writer.write(layer.weight, [*dict.fromkeys((path, stored_name(renamings, path)))])
                state |= {f"{path}.{key}": tensor for key, tensor in tensors.items()}
                torch.nn.Module._save_to_state_dict(layer, state, f"{path}.", False)
                of_experts += [scheme] * is_expert
            if self.consumes and isinstance(module, QuantizedLinear | QuantizedExperts):
                model.set_submodule(name, torch.nn.Identity())
                trim_heap()
        if of_experts and not self.expert_names:
            _warn("this architecture's quantised experts", "skip 'experts'")
        elif of_experts and not writer.suits_stacking(of_experts):
            _warn("experts in this format", "use 'int4', 'int8' or 'fp8' for all layers")
        if any(f".{TOWER}." in f".{key}" and key.endswith(".weight_packed") for key in state):
            _warn("a quantised vision tower", f"skip {TOWER!r}")
        return state, writer.settings(dense, of_experts[0] if of_experts else None)

    def _layers(self, model: Any, name: str) -> Iterator[tuple[str, torch.nn.Module, bool]]:
        """What a module stores: each part's name, the part, and whether it is an expert's matrix."""
        module, parts = model.get_submodule(name), name.split(".")
        renamed = dict(zip(PROJECTIONS, self.expert_names or PROJECTIONS, strict=True))
        if isinstance(module, QuantizedExperts):
            for path, layer in module.layers():
                expert, projection = path.split(".")
                yield f"{name}.{expert}.{renamed[projection]}", layer, True
        elif len(parts) > 2 and isinstance(model.get_submodule(".".join(parts[:-2])), ExpertList):
            yield ".".join([*parts[:-1], renamed[parts[-1]]]), module, True
        else:
            yield name, module, False


def attach(model: Any) -> None:
    """Call it before the first layer is replaced."""
    if not isinstance(getattr(model, "hf_quantizer", None), Saver):
        model._weight_conversions = saving_rules(model)
        model.hf_quantizer = Saver(model)


def _warn(what: str, remedy: str) -> None:
    warnings.warn(
        f"transformers cannot open {what}, although narrowgauge.load can; to suit both, {remedy}", stacklevel=5
    )


def _weights(model: torch.nn.Module) -> Iterator[Weight]:
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            yield module.weight
        elif isinstance(module, QuantizedExperts):
            yield from module.matrices(0)


def _is_dense_layer(module: torch.nn.Module) -> bool:
    """Routers and stacked experts count, because other tools hold them as linear layers."""
    matrices = [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim > 1]
    return bool({"weight", "down_proj"} & set(matrices)) and not isinstance(module, torch.nn.Embedding)
