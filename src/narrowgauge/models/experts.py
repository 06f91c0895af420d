"""`QuantizedExperts`: the stacked experts of a transformers model, run by `moe`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_weight import IntWeight
from ..formats.stacks import stack, unstack
from ..gemm.checks import Weight
from ..moe.api import moe
from ..nn.config import config_of
from ..nn.linear import QuantizedLinear, autocast, moved

IMPLEMENTATION = "narrowgauge"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
STACKS = ("gate_up_proj", "down_proj")
# transformers' classes are known by name, to spare importing it.
ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys(("SiLU", "SiLUActivation", F.silu), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
    "GELUActivation": "gelu",
    "ReLU": "relu",
}


def plain_activation(experts: Any) -> str | None:
    """The activation of dense experts that compute just what `moe` does, or else None."""
    wanted = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
    if any(getattr(experts, flag, None) is not value for flag, value in wanted.items()):
        return None
    if experts._apply_gate.__name__ != "_default_apply_gate" or getattr(experts, "has_post_expert_norm", False):
        return None
    if {name for name, _ in experts.named_parameters()} != set(STACKS):
        return None
    function = getattr(experts, "act_fn", None)
    return ACTIVATIONS.get(function) or ACTIVATIONS.get(type(function).__name__)


def dense_matrices(gate_up: torch.Tensor, down: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Each expert's gate, up and down matrix."""
    for first, second in zip(gate_up.detach(), down.detach(), strict=True):
        yield *first.chunk(2), second


class QuantizedExperts(torch.nn.Module):
    """Frozen gated experts. Their state is that of a list of experts, each with three quantised linear layers."""

    def __init__(self, gate_up_proj: Weight, down_proj: Weight, activation: str | None = "silu") -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = (
            weight.prepare() if isinstance(weight, FP8Tensor) else weight for weight in (gate_up_proj, down_proj)
        )
        self.activation = activation
        self.num_experts, self.hidden_dim, self.intermediate_dim = down_proj.shape

    @classmethod
    def from_matrices(cls, experts: Iterable[Iterable[Weight]], activation: str | None) -> QuantizedExperts:
        return cls(*_stacked(experts), activation)

    def matrices(self, expert: int) -> tuple[Weight, Weight, Weight]:
        """One expert's gate, up and down matrix."""
        first, inner = unstack(self.gate_up_proj, expert), self.intermediate_dim
        return first[:inner], first[inner:], unstack(self.down_proj, expert)

    def layers(self) -> Iterator[tuple[str, QuantizedLinear]]:
        """A copy of each matrix, under its name in the state."""
        for expert in range(self.num_experts):
            for name, matrix in zip(PROJECTIONS, self.matrices(expert), strict=True):
                yield f"{expert}.{name}", QuantizedLinear(matrix)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """The config's choice of implementation is not asked, because no other can read these weights."""
        return run_experts(self, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        return f"gate_up_proj={self.gate_up_proj}, down_proj={self.down_proj}, activation={self.activation!r}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> QuantizedExperts:
        self.gate_up_proj, self.down_proj = moved(self.gate_up_proj, fn), moved(self.down_proj, fn)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, layer in self.layers():
            layer._save_to_state_dict(destination, f"{prefix}{name}.", keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        try:
            if all(prefix + name in state_dict for name in STACKS):
                self._load_dense(*(state_dict.pop(prefix + name) for name in STACKS))
            else:
                self._load_layers(state_dict, prefix, local_metadata, missing_keys, error_msgs)
        except ValueError as error:
            error_msgs.append(f"{prefix[:-1]}: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_layers(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], missing: list[str], errors: list[str]
    ) -> None:
        absent: list[str] = []
        matrices, earlier = [], len(errors)
        for name, layer in self.layers():
            layer._load_from_state_dict(state, f"{prefix}{name}.", metadata, False, absent, [], errors)
            matrices.append(layer.weight)
        if len(absent) == len(matrices):
            missing += absent
        elif absent:
            raise ValueError(f"{absent[0]} is missing; it must be stored beside the other experts")
        elif len(errors) == earlier:
            self.gate_up_proj, self.down_proj = _stacked(matrices[at : at + 3] for at in range(0, len(matrices), 3))

    def _load_dense(self, gate_up: torch.Tensor, down: torch.Tensor) -> None:
        """The state of a model whose experts were left dense."""
        shapes = [tuple(weight.shape) for weight in (gate_up, down, self.gate_up_proj, self.down_proj)]
        if shapes[:2] != shapes[2:]:
            raise ValueError(f"the dense experts have shapes {shapes[:2]}; they must be {shapes[2:]}")
        warnings.warn("quantising the state's dense experts; to keep them as they are, skip 'experts'", stacklevel=2)
        configs, device = [config_of(matrix) for matrix in self.matrices(0)], self.down_proj.device
        self.gate_up_proj, self.down_proj = _stacked(
            [config.quantize(matrix.to(device)) for config, matrix in zip(configs, three, strict=True)]
            for three in dense_matrices(gate_up, down)
        )


def _stacked(experts: Iterable[Iterable[Weight]]) -> tuple[Weight, Weight]:
    firsts, seconds = [], []
    for gate, up, down in experts:
        joined: Any = IntWeight if isinstance(gate, IntWeight) else FP8Tensor
        firsts.append(joined.cat([gate, up]))
        seconds.append(down)
    first = stack(firsts)
    firsts.clear()
    return first, stack(seconds)


def run_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The experts implementation for transformers. Dense experts take their own loop."""
    if not isinstance(experts, QuantizedExperts):
        return inspect.unwrap(type(experts).forward)(experts, hidden_states, top_k_index, top_k_weights)
    x = autocast(hidden_states)
    y = moe(x, experts.gate_up_proj, experts.down_proj, top_k_index, top_k_weights, activation=experts.activation)
    return y if x is hidden_states else y.to(hidden_states.dtype)


def register() -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(IMPLEMENTATION, run_experts)


def choose_implementation(model: torch.nn.Module) -> None:
    """Name ours in each config that has no dense experts left, which would lose transformers' faster ones."""
    module: Any
    for module in model.modules():
        if hasattr(module, "set_experts_implementation") and "config" in vars(module):
            inside = list(module.modules())
            dense = any(hasattr(part, "_apply_gate") for part in inside)
            if not dense and any(isinstance(part, QuantizedExperts) for part in inside):
                register()
                module.config._experts_implementation = IMPLEMENTATION
