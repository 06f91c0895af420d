"""Groups of arguments of the attention kernels. What a call does without is an empty tuple, and is not compiled in."""

from typing import Any, NamedTuple


class Cache(NamedTuple):
    k: Any  # [page, token, head, channel]
    v: Any
    k_scale: Any  # [head], or [page, token, head]
    v_scale: Any
    pages: Any


class Tables(NamedTuple):
    pages: Any  # none, one, or K's and V's: [row, entry], or [entry] with page offsets
    entries: Any
    beams: Any  # [request, beam, position]
    beam_width: Any


class Batch(NamedTuple):
    lengths: Any
    q_offsets: Any
    shared_lengths: Any
    page_offsets: Any
    window: Any  # in a tuple
    mask: Any  # [row, new token, word], or [token, word]
    rows: Any
    tokens: Any  # of q
    most_new: Any  # in a row: exactly so many, without q_offsets
    sharers: Any
    capacity: Any
    shard: Any  # the rank, the ranks and the block, if the cache holds only some tokens


class Angles(NamedTuple):
    cos: Any  # [position, pair]
    sin: Any
    positions: Any  # [token]
    known: Any  # positions in the tables
    pairs: Any


class Inputs(NamedTuple):
    q: Any  # [token, head], with dense channels
    k: Any
    v: Any
    angles: Any
    scale: Any  # of the logits: to base 2, or over the cap if there is one
    cap: Any  # in base 2, in a tuple


class Results(NamedTuple):
    out: Any  # [token, head]
    lse: Any
    out_scale: Any  # a view, or a number in a tuple
    sinks: Any
    earlier: Any  # the out and lse of a launch over the other tokens


class Grid(NamedTuple):
    heads: Any
    runs: Any  # blocks for each head
    depth: Any  # stages in flight
    lead: Any  # how many steps before its end a block admits the next kernel
    early: Any  # runs of at most so many steps admit it even before the previous one has ended
