"""A model of the many-rows kernel's time, which serves only to rank its settings.

The constants are a least-squares fit of the logarithm, to 14 layer shapes at 16 to 1025 rows on an H100 (5% rms error).
"""

import math

from ..runtime.card import Card
from ..runtime.sizes import ceil_div
from .settings import ManyRows, Product


def _soft_max(*times: float) -> float:
    return sum(time**4 for time in times) ** 0.25


def microseconds(
    settings: ManyRows, token_tiles: int, shared_tiles: int, rows: int, weight: Product, card: Card
) -> float:
    """With the tokens cut into `token_tiles`, and `shared_tiles` dealt out by stream-K."""
    blocks = token_tiles * ceil_div(weight.strips, settings.strips) * settings.cluster
    tokens, rounds = ceil_div(rows, token_tiles), ceil_div(blocks, card.processors)
    waves = blocks / card.processors if shared_tiles else rounds
    idle = 1 - blocks / card.processors / waves  # such processors leave power for the others
    width = next(width for width in settings.widths if tokens <= width)
    width += 16 * (width < settings.tokens)  # it takes two instructions
    together = settings.residents if blocks > card.processors else 1
    per_128_columns = _soft_max(
        settings.strips / 4 * math.hypot(0.127, 0.00233 * width) * (1 - 0.26 * idle),  # decoding and multiplying
        0.195 / (settings.teams * together),  # one team's latency
        0.75 / ((settings.stages * settings.step / 128 - 1) * together),  # memory latency, over the stages in flight
        0.00165 * (tokens + settings.strips * weight.bits),  # filling a stage from L2
    )
    multiplying = waves * ceil_div(weight.width, 128) / settings.cluster * per_128_columns

    reading = 0.33e-6 * weight.height * weight.width * weight.bits / 8
    # Stream-K's blocks are out of step, so the more they read, the less of it they find in L2.
    streamed_megabytes = 2e-6 * shared_tiles * weight.width * (settings.strips * weight.bits + tokens)
    rereading = streamed_megabytes**2 / 6100 * (token_tiles > 1)
    share = shared_tiles / blocks
    looping = (1 - share) * _soft_max(multiplying, reading) + _soft_max(
        share * multiplying, share * reading + rereading
    )

    starting = 2.05 - (4.25 / weight.bits if settings.residents == 2 else 0) + 0.66 * rounds
    summing = 0.35 * math.log2(settings.cluster) + settings.tokens * settings.strips / 940 * settings.single_tile
    if shared_tiles:
        summing += 2.63 + tokens * settings.strips / 1040 * (1 + 0.94 * card.processors / shared_tiles)
    return starting + looping + summing
