"""Helix and expert parallelism, on torch.distributed."""

from ..attention.shard import Shard
from .exchange import ExpertExchange
from .helix import Helix
from .layers import ParallelExperts, ParallelMLP, RowParallelLinear

__all__ = ["ExpertExchange", "Helix", "ParallelExperts", "ParallelMLP", "RowParallelLinear", "Shard"]
