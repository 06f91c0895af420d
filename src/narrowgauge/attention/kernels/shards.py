"""Between a sequence's positions and their places in one rank's shard. Without a shard they are the same."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .arguments import Batch


@gluon.jit
def held(batch: Batch, length: gl.tensor) -> gl.tensor:
    """How many of so many first tokens are this rank's."""
    if len(batch.shard):
        rank, ranks, block = batch.shard
        length = gl.maximum(length, 0).to(gl.int32)
        turns = (length.to(gl.uint32) // (ranks * block).to(gl.uint32)).to(gl.int32)
        return turns * block + gl.minimum(gl.maximum(length - (turns * ranks + rank) * block, 0), block)
    else:
        return length


@gluon.jit
def position_at(batch: Batch, place: gl.tensor) -> gl.tensor:
    if len(batch.shard):
        rank, ranks, block = batch.shard
        return place + (place // block * (ranks - 1) + rank) * block
    else:
        return place
