"""The benchmarks of `attention` and `merge_attention`. Each yields one record for each case."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ..attention import reference
from ..attention.api import attention, merge_attention
from ..attention.cache import KVCache
from ..attention.rope import Rope
from . import attention_peers
from .attention_cases import FEWEST_COPIES, Case, Data, build
from .ceilings import Ceilings
from .timing import TOLERANCE, Contender, Record, against_best, copies, race, row_error

FP8_MATHS_TOLERANCE = 0.15  # XQA rounds queries and probabilities to FP8 too


def calls(op: Callable[..., Any], case: Case, data: Data) -> list[Callable[[], torch.Tensor]]:
    options: dict[str, Any] = {"window": case.window}
    if case.sharers > 1:
        options["shared_lengths"] = data.lengths.new_full((len(case.lengths) // case.sharers,), case.prefix)
    if case.step:
        options |= {"append": data.appended, "rope": Rope.from_table(data.cos_sin)}
    caches = [KVCache(k, v, data.table, k_scale=data.scales[0], v_scale=data.scales[1]) for k, v in data.pools]
    return [partial(op, data.q, cache, data.lengths, **options) for cache in caches]


def against_peers(cases: Sequence[Case], ceilings: Ceilings) -> Iterator[Record]:
    for case in cases:
        data = build(case)
        expected = calls(reference.attention, case, data)[0]()
        sides = {"ours": Contender(calls(attention, case, data), expected, TOLERANCE)}
        for name, builder in attention_peers.builders(case):
            tolerance = FP8_MATHS_TOLERANCE if name == "xqa" and case.cache.itemsize == 1 else TOLERANCE
            sides[name] = Contender(attention_peers.calls(builder, case, data), expected, tolerance)
        error = row_error(sides["ours"].calls[0](), expected)
        yield {"case": case.name, "cache": case.cache_name} | against_best(
            race(sides), ceilings.floor_us(case.bytes_read, case.flops), error
        )
        del data, sides
        torch.cuda.empty_cache()


def _first(op: Callable[..., Any], *arguments: Any, **options: Any) -> torch.Tensor:
    return op(*arguments, **options)[0]


def merging(token_counts: Sequence[int], ceilings: Ceilings) -> Iterator[Record]:
    """Eight ranks of 16 heads of 512, as Helix has them for DeepSeek's attention."""
    for tokens in token_counts:
        outs = torch.randn(tokens, 8, 16, 512, dtype=torch.bfloat16, device="cuda")
        stats = torch.randn(tokens, 8, 16, device="cuda")
        sets = [outs.clone() for _ in range(max(copies(outs.nbytes), FEWEST_COPIES))]
        expected = reference.merge_attention(outs, stats, dim=1, base=2)[0]
        ops: dict[str, Callable[..., Any]] = {"ours": partial(merge_attention, dim=1, base=2)}
        if importlib.util.find_spec("flashinfer"):
            ops["flashinfer"] = importlib.import_module("flashinfer").merge_states
        sides = {
            name: Contender([partial(_first, op, parts, stats) for parts in sets], expected, TOLERANCE)
            for name, op in ops.items()
        }
        error, floor = (
            row_error(sides["ours"].calls[0](), expected),
            ceilings.floor_us(outs.nbytes + expected.nbytes, 0),
        )
        yield {"case": f"merge-{tokens}", "cache": None} | against_best(race(sides), floor, error)
