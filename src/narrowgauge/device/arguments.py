"""Groups of kernel arguments. A field holds a type to compile, a number to launch, and a tensor in a kernel."""

from typing import Any, NamedTuple


class Matrix(NamedTuple):
    """A strided matrix. A plane of a packed weight is one too, with a row for each strip."""

    start: Any
    stride: Any
    height: Any
    width: Any


class View(NamedTuple):
    """A tensor of any rank."""

    start: Any
    strides: Any


class Target(NamedTuple):
    """The epilogue's."""

    out: Any
    out_stride: Any
    bias: Any
    bias_stride: Any
    residual: Any
    residual_stride: Any
    channel_scales: Any
    half: Any  # rows in the weight's first half
    height: Any


class Work(NamedTuple):
    """The schedule's."""

    token_tiles: Any
    weight_tiles: Any
    band: Any  # token tiles that sweep the weight together, so that they stay in L2
    tile_tokens: Any
    loaded_tokens: Any  # the same, rounded up to a multiple of the settings' `height_step`
    last_strip: Any  # where the weight's last tile starts
    steps: Any
    shared_tiles: Any
    lead: Any  # how many steps before its last load a block admits the next kernel, or -1 for at once


class Groups(NamedTuple):
    """The products of one launch, which have a weight each."""

    counts: Any  # of their rows: a view, or nothing if each has all `rows`
    number: Any
    rows: Any  # of each, or of all together if they are packed
    owners: Any = ()  # in place of counts: each row's group, which makes every row a tile of its own
    depths: Any = ()  # if the groups follow one another along K instead: `Groups` that says how
    fresh: Any = ()  # whether the previous kernel may still be writing these


class Gather(NamedTuple):
    """Where a product's rows are in x."""

    slots: Any  # each row's, or nothing if that is the row itself
    share: Any  # neighbouring slots that take the same row of x
