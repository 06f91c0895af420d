"""`Shard`: one rank's part of sequences that are dealt out in blocks."""

from typing import Any, NamedTuple

import torch


class Shard(NamedTuple):
    """Position p belongs to rank (p // block) % ranks. A rank keeps its tokens in order, without gaps."""

    rank: int = 0
    ranks: int = 1
    block: int = 1

    def held(self, lengths: Any) -> Any:
        """How many of a sequence's first `lengths` tokens are this rank's: a number, or a tensor."""
        turn = self.ranks * self.block
        rest = lengths % turn - self.rank * self.block
        own = rest.clamp(0, self.block) if isinstance(rest, torch.Tensor) else min(max(rest, 0), self.block)
        return lengths // turn * self.block + own

    def places(self, positions: torch.Tensor) -> torch.Tensor:
        """Where these positions lie in this rank's row, or -1 for those of other ranks."""
        return torch.where(positions // self.block % self.ranks == self.rank, self.held(positions), -1)

    def positions(self, places: torch.Tensor) -> torch.Tensor:
        return (places // self.block * self.ranks + self.rank) * self.block + places % self.block
