"""Logits that are not finite, from which greedy decoding would take token 0 without a word."""

from typing import Any

import torch


def not_finite(dtype: torch.dtype) -> ValueError:
    advice = "it may overflow float16: try bfloat16" if dtype == torch.float16 else "check its weights"
    return ValueError(f"the model's logits are not finite; {advice}")


def refuse_non_finite(model: Any, inputs: Any, output: Any) -> None:
    """A forward hook, for transformers' loops. Ours makes the same check itself."""
    if not output.logits[:, -1].max().isfinite():
        raise not_finite(model.dtype)
