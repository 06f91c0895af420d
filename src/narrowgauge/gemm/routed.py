"""What the kernels need to know of a product whose rows are tokens' choices of experts, which are called *slots*."""

from typing import Any, NamedTuple

import torch

from ..device.arguments import Gather, Groups, View
from ..device.describe import view
from ..runtime.binding import address, integer


class Routed(NamedTuple):
    """The launch's tensor "counts" has each expert's count and then each row's slot, or else the slots' `ids`."""

    experts: int
    slots: int
    ids: torch.dtype | None  # if the slots are left unsorted
    share: int  # of slots that take the same row of x, or 0 if x has a row for each, in order
    listed: int | None = None  # the tokens of the tiles that the previous product has listed, after the routing

    @property
    def rows_of_x(self) -> int:
        return self.slots // (self.share or 1)

    @property
    def size(self) -> int:
        """Of the routing, which ends with each slot's row."""
        return self.experts + 2 * self.slots

    @property
    def spare(self) -> int:
        """Room for that list, whose tiles have 16 tokens or more."""
        return 1 + 3 * min(self.slots, self.experts + self.slots // 16)

    @property
    def groups(self) -> Groups:
        """Only the product that gathers comes straight after the routing."""
        values = view("counts", torch.empty(2, dtype=self.ids or torch.int32, device="meta"))
        sizes = integer(self.experts), integer(self.slots)
        return Groups(() if self.ids else values, *sizes, values if self.ids else (), (), integer(int(self.share > 0)))

    @property
    def gather(self) -> Any:
        slots = View(address("counts", torch.int32, offset=4 * self.experts), (integer(1),))
        return Gather(() if self.ids else slots, integer(self.share)) if self.share else ()
