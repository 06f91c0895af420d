"""transformers' rules for how a checkpoint's names differ from a model's."""

import copy
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, rename_source_key

from .experts import PROJECTIONS

# What checkpoints call an expert's gate, up and down matrix.
EXPERT_NAMES = (PROJECTIONS, ("w1", "w3", "w2"))


class Names:
    """Make it while the model is dense."""

    def __init__(self, model: Any) -> None:
        rules = copy.deepcopy(get_model_conversion_mapping(model))
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self.tensors = model.state_dict(keep_vars=True)

    def locate(self, key: str) -> tuple[str, list[str]]:
        """The model's name for a stored tensor, and the operations that transformers applies to it on the way."""
        name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self.tensors)
        if name not in self.tensors and key in self.tensors:
            return key, []
        steps: list[Any] = next((rule.operations for rule in self._converters if pattern in rule.source_patterns), [])
        return name, [type(step).__name__ for step in steps]


def expert_names(model: Any) -> tuple[str, ...] | None:
    """None if the architecture's checkpoints do not store experts one by one."""
    patterns = [pattern for rule in get_model_conversion_mapping(model) for pattern in rule.source_patterns]
    return next((names for names in EXPERT_NAMES if any(f"*.{names[0]}." in pattern for pattern in patterns)), None)


def saving_rules(model: Any) -> list[Any]:
    """The rules to undo when saving, less those that split or join tensors, which would garble packed ones.

    transformers also reads tensors that are stored under the model's own names.
    """
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
    keys = [key for key, _ in model.named_parameters()]
    return [rule for rule in rules if not isinstance(rule, WeightConverter) or any(alters(rule, key) for key in keys)]


def alters(rule: Any, key: str) -> bool:
    return isinstance(rule, WeightConverter) and rule.rename_source_key(key)[1] is not None


def stored_name(rules: list[Any], layer: str) -> str:
    """`rules` are reversed ones."""
    return rename_source_key(f"{layer}.weight", rules, [])[0].removesuffix(".weight")


def reversed_renamings(rules: list[Any]) -> list[Any]:
    return [rule.reverse_transform() for rule in reversed(rules) if not isinstance(rule, WeightConverter)]
