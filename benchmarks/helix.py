"""One rank's work in Helix, for a request of a million tokens.

It is timed on one GPU, so the all-to-all is left out: the merge reads a send buffer, which has the same shape.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

import narrowgauge as ng
from narrowgauge.bench import attention_cases
from narrowgauge.bench.timing import gpu_us
from narrowgauge.parallel import Shard
from narrowgauge.parallel.helix import attend_to_shard, merge_shards

TOKENS, BLOCK = 1 << 20, 64
FORMS = {
    "mla-128": partial(attention_cases.latent_case, heads=128),
    "mla-16": partial(attention_cases.latent_case, heads=16),
    "gqa-64/8": partial(attention_cases.Case, group=8),
}


def one_rank(q, cache, lengths, shard):
    return merge_shards(attend_to_shard(q, cache, lengths, shard).unflatten(0, (shard.ranks, -1)))


def measure(form, ranks):
    shard = Shard(0, ranks, BLOCK)
    case = FORMS[form]("shard", (shard.held(TOKENS),))
    data = attention_cases.build(case)
    caches, whole = [ng.KVCache(k, v, data.table) for k, v in data.pools], data.lengths * ranks
    sharded = [partial(one_rank, data.q, cache, whole, shard) for cache in caches]
    plain = [partial(ng.attention, data.q, cache, data.lengths) for cache in caches]
    rank_us, plain_us = (round(us, 1) for us in gpu_us([sharded, plain]))
    sent = attend_to_shard(data.q, caches[0], whole, shard).nbytes * (ranks - 1) // ranks
    return {
        "form": form,
        "ranks": ranks,
        "rank_us": rank_us,
        "plain_us": plain_us,
        "bytes_sent": sent,
        "cache_bytes": case.bytes_read,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path)
    output = parser.parse_args().output
    rows = [measure(form, ranks) for form in FORMS for ranks in (1, 8, 16, 32, 64) if form != "mla-16" or ranks <= 16]
    print(torch.cuda.get_device_name(), *rows, sep="\n")
    if output:
        output.write_text(json.dumps({"card": torch.cuda.get_device_name(), "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
