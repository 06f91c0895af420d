"""How a routing lies in memory. Its *slots* are tokens' choices of experts, each of which becomes a row."""

from typing import NamedTuple

import torch


class Routed(NamedTuple):
    """The memory is int32: each expert's count, each row's slot, each slot's row. Or else it is the unsorted `ids`."""

    experts: int
    slots: int
    ids: torch.dtype | None = None
    share: int = 0  # of slots that take the same row of a product's x, or 0 if x has a row for each, in order
    listed: int | None = None  # the tokens of the tiles that the previous product has listed, after the routing

    @property
    def rows_of_x(self) -> int:
        return self.slots // (self.share or 1)

    @property
    def lengths(self) -> list[int]:
        return [self.experts, self.slots, self.slots]

    @property
    def size(self) -> int:
        return sum(self.lengths)

    def offset(self, part: int) -> int:
        """In bytes. Part 3 is the list of tiles."""
        return 4 * sum(self.lengths[:part])
