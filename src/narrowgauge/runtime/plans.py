"""Checks and launch decisions are made once for each kind of call, and kept as a *plan*."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

MOST_PLANS = 8192
Plan = Callable[..., Any]


def kinds(tensors: Iterable[Any]) -> Hashable:
    """All that a plan may depend on."""
    try:
        return tuple([t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors])
    except AttributeError:  # one is no tensor, as making the plan will say
        return object()


class Plans:
    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make
        self._made: dict[Any, Plan] = {}

    def find(self, key: Any, *arguments: Any) -> Plan:
        try:
            return self._made[key]
        except (KeyError, TypeError):  # an option that cannot be hashed is a wrong one, as making the plan will say
            pass
        if len(self._made) >= MOST_PLANS:
            self.clear()
        plan = self._made[key] = self._make(*arguments)
        return plan

    def clear(self) -> None:
        self._made.clear()
