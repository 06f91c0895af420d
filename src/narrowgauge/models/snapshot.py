"""Whether anything in a model was replaced, found out in a fraction of the time that describing it takes."""

from typing import Any

TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class Snapshot:
    """Every object that the model's modules hold, and where its tensors lie. Their values are free to change."""

    def __init__(self, model: Any) -> None:
        states = [vars(module) for module in model.modules() if module is not model]
        self._tables = [vars(model.config), vars(model.config.get_text_config()), model._modules, *states]
        self._tables += [state[name] for state in states for name in TABLES]
        self._copies = list(map(dict, self._tables))
        self._tensors = [*model.parameters(), *model.buffers()]
        self._places = [tensor.data_ptr() for tensor in self._tensors]

    def holds(self) -> bool:
        try:  # containers compare by identity first
            return self._tables == self._copies and self._places == [tensor.data_ptr() for tensor in self._tensors]
        except (RuntimeError, TypeError):  # two tensors were compared, so one was replaced
            return False
