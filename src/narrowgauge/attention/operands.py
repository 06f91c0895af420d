"""The arguments of the attention ops as flat records, which is how checks, custom ops and kernels take them."""

from typing import NamedTuple

import torch

from .shard import Shard

Optional = torch.Tensor | None
FP8 = torch.float8_e4m3fn
LARGEST_CODE = {FP8: 448.0, torch.int8: 127.0}
MOST_TOKENS = 1 << 30  # in one request


class Storage(NamedTuple):
    """A cache's tensors."""

    k: torch.Tensor
    v: torch.Tensor
    k_table: Optional  # with `page_offsets`, the page lists laid end to end
    v_table: Optional  # None if it is the same
    page_offsets: Optional
    k_scale: Optional
    v_scale: Optional

    @property
    def rows(self) -> int:
        if self.page_offsets is not None:
            return self.page_offsets.shape[0] - 1
        return (self.k if self.k_table is None else self.k_table).shape[0]

    @property
    def tail(self) -> int:
        """The channels that only keys have. With any, the cache is MLA's: its values are its keys' other channels."""
        return self.k.shape[-1] - self.v.shape[-1]

    @property
    def capacity(self) -> int:
        """The most tokens that a row can hold. A page list of its own may allow fewer."""
        return min(self.k.shape[1] * (1 if self.k_table is None else self.k_table.shape[-1]), MOST_TOKENS)


class Rotation(NamedTuple):
    cos: Optional = None
    sin: Optional = None
    positions: Optional = None


class Operands(NamedTuple):
    q: torch.Tensor
    lengths: torch.Tensor
    sinks: Optional
    mask: Optional
    q_offsets: Optional
    beam_table: Optional
    shared_lengths: Optional
    out_scale: Optional
    new_k: Optional
    new_v: Optional
    cos: Optional
    sin: Optional
    positions: Optional


class Options(NamedTuple):
    scale: float | None
    window: int | None
    softcap: float | None
    out_factor: float | None  # `out_scale`, when it is a number
    style: str | None  # of RoPE
    shard: Shard | None
    return_lse: bool


class Appended(NamedTuple):
    new_k: torch.Tensor
    new_v: torch.Tensor
    k_slots: torch.Tensor
    v_slots: torch.Tensor
    cos: Optional
    sin: Optional
    positions: Optional


def result_dtype(operands: Operands, options: Options) -> torch.dtype:
    return operands.q.dtype if operands.out_scale is None and options.out_factor is None else FP8


def result_shape(q: torch.Tensor, value_dim: int) -> tuple[int, ...]:
    return (*q.shape[:-1], value_dim)


def mask_bits(mask: torch.Tensor) -> int:
    """How many tokens one element of a mask stands for."""
    return 1 if mask.dtype == torch.bool else 8 * mask.dtype.itemsize
