"""`Ranks`: a process group, whose members set a layer up together or fail together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, group: Any) -> None:
        """A process group, a DeviceMesh of one dimension, or None for all processes."""
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("torch.distributed is not set up; start with torchrun, and call init_process_group")
        if isinstance(group, dist.DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f"group is a mesh of {group.ndim} dimensions; it must be one of them, as in mesh['cp']"
                )
            group = group.get_group()
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}; it must be a process group that has this rank, a DeviceMesh or None")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    @contextmanager
    def together(self) -> Iterator[dict[str, Any]]:
        """Fill the dict with what all must agree on. If one rank raised alone, the others would wait for good."""
        facts: dict[str, Any] = {}
        failure = None
        try:
            yield facts
        except Exception as error:
            failure = error
        reports: list[Any] = [None] * self.size
        dist.all_gather_object(reports, (failure and str(failure), facts), self.group)
        if failure is not None:
            raise failure
        for rank, (message, _) in enumerate(reports):
            if message is not None:
                raise ValueError(f"rank {rank} could not set up: {message}")
        for name in facts:
            if any(theirs.get(name) != facts[name] for _, theirs in reports):
                values = [theirs.get(name) for _, theirs in reports]
                raise ValueError(f"{name} is {values}, by rank; it must be the same on all")

    def share(self, name: str, count: int) -> slice:
        """This rank's equal part."""
        if type(count) is not int or count < 1 or count % self.size:
            raise ValueError(f"{name} is {count!r}; it must be a positive multiple of the {self.size} ranks")
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        if part.requires_grad:
            raise RuntimeError("this layer has no backward pass, and an argument requires a gradient; use no_grad()")
        dist.all_reduce(part, group=self.group)
        return part
