"""Load a model's large layers one at a time, while transformers loads the rest.

Before transformers reads anything, each such weight stops being a parameter and stays an empty tensor. Afterwards it is
read, moved to its device and quantised or unpacked there.
"""

import re
import warnings
from typing import Any

import torch
from transformers.utils.logging import tqdm

from ..checkpoints.files import Shards
from ..checkpoints.settings import Reader
from ..formats.fp8_tensor import FP8Tensor
from ..gemm.checks import Weight
from ..nn.config import Weights, config_of
from ..quantize.weights import check_weight
from .expert_list import ExpertList
from .experts import STACKS, QuantizedExperts, plain_activation
from .heap import trim_heap
from .quantize import Config, adopt, choose_configs, install, replace_layers
from .routers import accept_quantized_routers
from .selection import is_dense_layer, is_linear, obstacle, select_layers
from .stored_layers import Matrix, StoredLayers


class Stream:
    def __init__(
        self, model: Any, files: list[str], reader: Reader | None, weights: Weights | None, skip: list[str]
    ) -> None:
        """`model` is still empty."""
        self.model, self.weights = model, weights
        self.notes: dict[str, str] = {}  # each warning, with the first layer that it is about
        selected = [] if weights is None else select_layers(model, skip)
        self.configs = {} if weights is None else choose_configs(model, selected, weights)
        self.stored = StoredLayers(model, Shards(files), reader)
        ties = model.all_tied_weights_keys
        tied = {key.removesuffix(".weight") for key in (*ties, *ties.values())}
        alone = {names[0] for names in selected if len(names) == 1} - tied
        found = self.stored.found
        self.names = [n for n, _ in model.named_modules() if n in found and (found[n].quantized or n in alone)]
        self.rest = [names for names in selected if names[0] not in self.names]
        for name in self.names:
            if f"{name}.weight" in ties.values():
                raise ValueError(f"{name}.weight is quantised; it must be dense, as another layer is tied to it")
            ties.pop(f"{name}.weight", None)
        self.layers = [name for name in self.names if self._stays_quantized(name)]
        self.activations = {name: plain_activation(model.get_submodule(name)) for name in self.names}
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self.ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {*(self.ignored or ()), *map(self._set_aside, self.names)}

    def _stays_quantized(self, name: str) -> bool:
        return is_dense_layer(self.model, name) and not obstacle(self.model.get_submodule(name))

    def _set_aside(self, name: str) -> str:
        """Gives a pattern for the tensors that transformers will now find no use for."""
        module, stored = self.model.get_submodule(name), self.stored.found[name]
        for key in STACKS if stored.projections else ("weight",):
            setattr(module, key, module._parameters.pop(key).detach())
        prefix = f"{self.model.base_model_prefix}."
        names = "|".join(re.escape(one.removeprefix(prefix)) for one in {name, stored.prefix})
        return rf"^(?:{re.escape(prefix)})?(?:{names})\.{'' if stored.quantized or stored.projections else 'weight$'}"

    def finish(self, device: torch.device) -> None:
        model = self.model
        model._keys_to_ignore_on_load_unexpected = self.ignored
        for key, tensor in model.state_dict().items():  # with a quantiser, transformers may not check these
            if tensor.shape != self.shapes.get(key, tensor.shape):
                shapes = f"{tuple(tensor.shape)}; it must be {tuple(self.shapes[key])}"
                raise ValueError(f"the checkpoint's {key} has shape {shapes}")
        adopt(model, self.layers)
        for name in tqdm(
            self.names, desc="Quantising" if self.configs else "Unpacking", unit="layer", disable=not self.names
        ):
            self._load(name, device)
            trim_heap()
        replace_layers(model, self.rest, self.configs, device)
        if self.weights is not None:
            accept_quantized_routers(model, self.weights)
        for note, name in self.notes.items():
            warnings.warn(note.format(name), stacklevel=2)

    def _load(self, name: str, device: torch.device) -> None:
        old = self.model.get_submodule(name)
        if self.stored.found[name].projections:
            install(self.model, [name], self._experts(name, device))
            return
        matrix = self._convert(name, self.stored.found[name].prefix, self.stored.matrix(name, device), old.weight.dtype)
        if name in self.layers:
            install(self.model, [name], matrix)
            return
        assert not isinstance(matrix, torch.Tensor)
        if is_linear(old) and is_dense_layer(self.model, name):
            self.notes.setdefault(f"dequantised {{}} and those like it: {obstacle(old)}", name)
        old.weight = torch.nn.Parameter(matrix.dequantize(old.weight.dtype))

    def _experts(self, name: str, device: torch.device) -> torch.nn.Module:
        old = self.model.get_submodule(name)
        flat: list[Any] = [
            self._convert(name, *named, old.down_proj.dtype) for named in self.stored.experts(name, device)
        ]
        experts = [flat[at : at + 3] for at in range(0, len(flat), 3)]
        reason = "some are dense"
        if not any(isinstance(matrix, torch.Tensor) for matrix in flat):
            try:
                return QuantizedExperts.from_matrices(experts, self.activations[name])
            except ValueError as error:
                reason = str(error).partition(";")[0]
        self.notes.setdefault(f"experts such as {{}} run one by one, which is slow: {reason}", name)
        return ExpertList(experts, self.activations[name])

    def _convert(self, name: str, layer: str, matrix: Matrix, dtype: torch.dtype) -> Matrix:
        config = self.configs.get(name)
        if config is None:
            return matrix
        if not isinstance(matrix, torch.Tensor):
            if self._is_as_asked(matrix, config):
                return matrix
            self.notes.setdefault(
                "quantised {} and others a second time, which adds error; weights=None does not", name
            )
            matrix = matrix.dequantize(dtype)
        check_weight(matrix, f"{layer}.weight")
        return config.quantize(matrix)

    def _is_as_asked(self, weight: Weight, config: Config) -> bool:
        """A preset takes any groups or blocks."""
        if isinstance(self.weights, str):
            return self.weights == ("fp8" if isinstance(weight, FP8Tensor) else f"int{weight.bits}")
        return config_of(weight) == config
