"""Find a model's layers in a checkpoint, and read them one matrix at a time."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..checkpoints.files import Shards
from ..checkpoints.readers import MARKS
from ..checkpoints.settings import Reader
from ..formats.int_format import FLOATS
from ..formats.stored import fetch
from ..gemm.checks import Weight
from .experts import PROJECTIONS, STACKS, dense_matrices, plain_activation
from .names import EXPERT_NAMES, Names
from .quantize import dense_weight
from .selection import is_conv1d

Matrix = Weight | torch.Tensor
EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)")
STACKING = {"MergeModulelist", "Concatenate"}


class Stored(NamedTuple):
    """Where a module is in the checkpoint. A linear layer is its `prefix`, and experts lie below theirs."""

    prefix: str
    projections: tuple[str, ...]  # of each expert; STACKS if they are stored stacked, and empty for a linear layer
    quantized: bool


class StoredLayers:
    def __init__(self, model: Any, shards: Shards, reader: Reader | None) -> None:
        self.model, self.shards, self.reader = model, shards, reader
        self.found: dict[str, Stored] = {}
        names = Names(model)
        for layer, leaves in shards.layers.items():
            marks = [f"{layer}.{leaf}" for leaf in leaves if self._is_mark(names, f"{layer}.{leaf}", leaf)]
            if place := self._place(names, layer, leaves, bool(marks)):
                name, stored = place
                earlier = self.found.get(name, stored)
                self.found[name] = stored._replace(quantized=stored.quantized or earlier.quantized)
            if marks and (place or _is_in_model(model, names, layer, marks)):
                if reader is None:
                    raise ValueError(f"{marks[0]} is quantised; config.json must have a quantization_config for it")
                if not place:
                    raise ValueError(f"{marks[0]} is quantised; in this architecture, that layer must be dense")

    def _is_mark(self, names: Names, key: str, leaf: str) -> bool:
        """Whether a tensor shows quantisation. A model may have integers of its own, or tensors with such names."""
        codes = self.shards.holds_codes(key)
        if not codes and leaf not in MARKS:
            return False
        own = names.tensors.get(names.locate(key)[0])
        if own is None:
            return leaf in MARKS or leaf == "weight"
        return codes and isinstance(own, torch.nn.Parameter) and own.is_floating_point()

    def _place(self, names: Names, layer: str, leaves: list[str], quantized: bool) -> tuple[str, Stored] | None:
        """None for what transformers must rearrange, and for what is no matrix."""
        key, steps = names.locate(f"{layer}.weight")
        if not steps and key in names.tensors and key.endswith(".weight") and names.tensors[key].ndim == 2:
            return (
                (key.removesuffix(".weight"), Stored(layer, (), quantized)) if quantized or "weight" in leaves else None
            )
        projections: tuple[str, ...]
        if (expert := EXPERT.fullmatch(layer)) and STACKING.issuperset(steps):
            prefix, projections = expert[1], next((known for known in EXPERT_NAMES if expert[3] in known), ())
        elif set(STACKS) <= set(leaves) and not quantized and not names.locate(f"{layer}.{STACKS[0]}")[1]:
            prefix, projections = layer, STACKS
        else:
            return None
        key, steps = names.locate(f"{prefix}.down_proj")
        name = key.removesuffix(".down_proj")
        if projections and not steps and key in names.tensors and plain_activation(self.model.get_submodule(name)):
            return name, Stored(prefix, projections, quantized)
        return None

    def matrix(self, name: str, device: torch.device) -> Matrix:
        """The `[out, in]` weight of a linear layer, a router or an embedding."""
        layer = self.model.get_submodule(name)
        return self._read(self.found[name].prefix, name, dense_weight(layer), device, layer)

    def experts(self, name: str, device: torch.device) -> Iterator[tuple[str, Matrix]]:
        """The gate, up and down matrix of each expert in turn, with the checkpoint's name for it."""
        (prefix, projections, _), experts = self.found[name], self.model.get_submodule(name)
        if projections == STACKS:
            wholes = [self._dense(f"{prefix}.{stack}", getattr(experts, stack).shape) for stack in STACKS]
            for three in dense_matrices(*wholes):
                yield from ((prefix, matrix.to(device).to(experts.down_proj.dtype)) for matrix in three)
            return
        if f"{prefix}.{len(experts.down_proj)}.{projections[0]}" in self.shards.layers:
            raise ValueError(f"{prefix} has too many experts; it must have {len(experts.down_proj)}")
        for index, three in enumerate(dense_matrices(experts.gate_up_proj, experts.down_proj)):
            for stored, own, like in zip(projections, PROJECTIONS, three, strict=True):
                layer = f"{prefix}.{index}.{stored}"
                yield layer, self._read(layer, f"{name}.{index}.{own}", like, device)

    def _read(self, layer: str, name: str, like: torch.Tensor, device: torch.device, module: Any = None) -> Matrix:
        leaves = self.shards.layers.get(layer, [])
        if self.reader is None or (MARKS.isdisjoint(leaves) and not self.shards.holds_codes(f"{layer}.weight")):
            transposed = is_conv1d(module)
            dense = self._dense(f"{layer}.weight", like.T.shape if transposed else like.shape).to(device).to(like.dtype)
            return dense.T if transposed else dense
        if strays := sorted(set(leaves) - {*self.reader.KEYS, "bias"}):
            raise ValueError(f"{layer}.{strays[0]} is not of this format; a layer must hold only {self.reader.KEYS}")
        # GPTQ gives every layer a bias, of zeros if the model has none.
        if "bias" in leaves and getattr(module, "bias", None) is None and self.shards.read(f"{layer}.bias").any():
            raise ValueError(f"{layer}.bias is not zero; it must be, as config.json gives this layer no bias")
        tensors = {leaf: self.shards.read(f"{layer}.{leaf}").to(device) for leaf in leaves if leaf != "bias"}
        try:
            return self.reader.read(tensors, like.shape, (layer, name))
        except ValueError as error:
            raise ValueError(f"the checkpoint's {layer}.{error}") from error

    def _dense(self, key: str, shape: torch.Size) -> torch.Tensor:
        if key not in self.shards:
            raise ValueError(f"the checkpoint lacks {key}")
        key, tensor = f"the checkpoint's {key}", self.shards.read(key)
        return fetch({key: tensor}, key, tuple(shape), (*FLOATS, torch.float64))


def _is_in_model(model: Any, names: Names, layer: str, keys: list[str]) -> bool:
    """Checkpoints also hold layers that the model has no use for, such as those that draft tokens."""
    if any(names.locate(key)[0] in names.tensors for key in (f"{layer}.weight", *keys)):
        return True
    if expert := EXPERT.fullmatch(layer):
        return names.locate(f"{expert[1]}.down_proj")[0] in names.tensors
    # A module without parameters, such as an activation that AWQ has scaled.
    return names.locate(f"{layer}.weight")[0].removesuffix(".weight") in dict(model.named_modules())
