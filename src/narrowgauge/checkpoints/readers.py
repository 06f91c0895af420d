"""Choose the reader for a checkpoint's `quantization_config`."""

import re
from collections.abc import Callable

from ..formats import compressed_tensors
from .awq import AWQ
from .compressed_tensors import CompressedTensors
from .deepseek import DeepSeek
from .eetq import EETQ
from .gptq import GPTQ
from .settings import Reader, Settings

READERS: dict[str, Callable[[Settings], Reader]] = {
    "gptq": GPTQ,
    "awq": AWQ,
    "compressed-tensors": CompressedTensors,
    "fp8": DeepSeek,
    "eetq": EETQ,
}
# A tensor with one of these names shows that its layer is quantised.
MARKS = frozenset((*GPTQ.KEYS, *compressed_tensors.KEYS, "weight_scales", "weight_scale_inv"))


def reader_for(settings: Settings) -> Reader:
    method = str(settings.get("quant_method") or "an unnamed method")
    if method.lower() not in READERS:
        raise ValueError(f"the model is already quantised with {method}; it must be one of {', '.join(READERS)}")
    try:
        return READERS[method.lower()](settings)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"the quantization_config is malformed for {method} ({error!r})") from error
