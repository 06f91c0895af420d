"""One rank's work in Helix, for a request of a million tokens with 64 query heads and 8 KV heads of 128.

It is timed on one GPU, so the all-to-all is left out: the merge reads a send buffer, which has the same shape.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

import narrowgauge as ng
from narrowgauge.bench.timing import copies, gpu_us
from narrowgauge.parallel import Shard
from narrowgauge.parallel.helix import attend_to_shard, merge_shards

TOKENS, HEADS, KV_HEADS, DIM, BLOCK = 1 << 20, 64, 8, 128, 64


def one_rank(q, cache, lengths, shard):
    return merge_shards(attend_to_shard(q, cache, lengths, shard).unflatten(0, (shard.ranks, -1)))


def measure(ranks):
    shard, like = Shard(0, ranks, BLOCK), {"dtype": torch.bfloat16, "device": "cuda"}
    size, q = (2, 1, shard.held(TOKENS), KV_HEADS, DIM), torch.randn(1, HEADS, DIM, **like)
    caches = [ng.KVCache(*torch.randn(size, **like)) for _ in range(copies(2 * torch.Size(size).numel()))]
    whole = torch.tensor([TOKENS], dtype=torch.int32, device="cuda")
    sharded = [partial(one_rank, q, cache, whole, shard) for cache in caches]
    plain = [partial(ng.attention, q, cache, shard.held(whole)) for cache in caches]
    rank_us, plain_us = (round(us, 1) for us in gpu_us([sharded, plain]))
    sent = attend_to_shard(q, caches[0], whole, shard).nbytes * (ranks - 1) // ranks
    return {"ranks": ranks, "rank_us": rank_us, "plain_us": plain_us, "bytes_sent": sent}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path)
    output, rows = parser.parse_args().output, [measure(ranks) for ranks in (8, 16, 32, 64)]
    print(torch.cuda.get_device_name(), *rows, sep="\n")
    if output:
        output.write_text(json.dumps({"card": torch.cuda.get_device_name(), "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
