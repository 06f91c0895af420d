"""Which calls of `generate` the fused pass or the latent cache can serve, and which of those our own loop can."""

from typing import Any

import torch
import transformers as hf

from ..decoder.sampler import Sampling
from .attention import IMPLEMENTATION
from .cache import Cache
from .describe import Obstacle, check_causal, check_dtype

CACHE = "cache" if "cache" in hf.generation.GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
UNDERSTOOD = {CACHE, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "streamer", "tokenizer"}
UNDERSTOOD |= {"inputs_tensor", "assistant_model", "assistant_tokenizer"}
LATENT_ON_REQUEST = {"cuda"}  # the devices whose MLA has not been run
# In the order in which they must come, each with what it sets.
PROCESSORS: dict[type, Any] = {
    hf.RepetitionPenaltyLogitsProcessor: lambda p, prompt: {"penalty": p.penalty, "ignored": _ignored(p, prompt)},
    hf.MinLengthLogitsProcessor: lambda p, prompt: {"fewest": p.min_length - prompt},
    hf.MinNewTokensLengthLogitsProcessor: lambda p, prompt: {"fewest": p.min_new_tokens},
    hf.TemperatureLogitsWarper: lambda p, prompt: {"temperature": p.temperature},
    hf.TopKLogitsWarper: lambda p, prompt: {"top_k": p.top_k},
    hf.TopPLogitsWarper: lambda p, prompt: {"top_p": p.top_p},
}


def check_inputs(model: Any, input_ids: torch.Tensor, config: Any, arguments: dict[str, Any], reorders: bool) -> None:
    """`reorders` is whether the loop does more to the cache than add to it."""
    for name, value in arguments.items():
        blank = (
            value is None
            or value is False
            or (isinstance(value, dict) and not any(value.values()))
            or (name == "token_type_ids" and not value.any())
        )
        if name not in UNDERSTOOD and not blank:
            raise Obstacle(name)
    cache, mask, positions = (arguments.get(name) for name in (CACHE, "attention_mask", "position_ids"))
    if cache is None or not config.use_cache or not input_ids.numel():
        raise Obstacle("use_cache=False or an empty prompt")
    if not isinstance(cache, Cache):
        if type(cache) is not hf.DynamicCache or cache.offloading:
            raise Obstacle(f"a {type(cache).__name__}" if type(cache) is not hf.DynamicCache else "an offloaded cache")
        if reorders and must_stay(cache, model, config):
            raise Obstacle("a DynamicCache beside beams or drafts")
    real = _left_padded(mask)
    if positions is not None:
        real = torch.ones(1, positions.shape[-1], dtype=torch.bool, device="cpu") if real is None else real
        if positions.shape[-1] != real.shape[1] or (real & (positions.cpu() != real.cumsum(1) - 1)).any():
            raise Obstacle("position_ids")


def _left_padded(mask: torch.Tensor | None) -> torch.Tensor | None:
    """On the host."""
    real = None if mask is None else mask.bool().cpu()
    if real is not None and not real[:, -1].all():
        raise Obstacle("padding on the right")
    return real


def check_autocast(dtype: torch.dtype, device: torch.device) -> None:
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        raise Obstacle("autocast to another dtype")


def check_latent_inputs(model: Any, config: Any, arguments: dict[str, Any]) -> None:
    """For our cache to take the place of the one in `arguments`, under the model's own modules."""
    cache, mask, base = arguments.get(CACHE), arguments.get("attention_mask"), model.get_decoder()
    if cache is None or not config.use_cache or (base.training and base.gradient_checkpointing):
        raise Obstacle("use_cache=False or gradient checkpointing")
    if type(cache) is not hf.DynamicCache or config.cache_implementation or getattr(cache, "_is_user_defined", False):
        raise Obstacle(f"a {type(cache).__name__} that was asked for")
    if base.config._attn_implementation != IMPLEMENTATION:
        raise Obstacle(f"the attention implementation {base.config._attn_implementation}")
    if any(part._compiled_call_impl or "forward" in vars(part) for part in (model, base)):
        raise Obstacle("a compiled or wrapped forward")  # whose masks would not carry the padding
    if mask is not None and mask.ndim != 2:
        raise Obstacle(f"a mask with {mask.ndim} axes")
    _left_padded(mask)
    places = set()
    for layer in base.layers:
        if "_narrowgauge_base" not in vars(type(layer.self_attn)):
            raise Obstacle("an attention module that was replaced")
        check_causal(layer.self_attn)
        places |= {(gain.dtype, gain.device) for gain in layer.self_attn.kv_a_layernorm.parameters()}
    if len(places) != 1:
        raise Obstacle("layers of several dtypes or devices")
    ((dtype, device),) = places
    check_dtype(dtype, device)
    check_autocast(dtype, device)
    if device.type in LATENT_ON_REQUEST:
        raise Obstacle("a GPU, where MLA's kernel is untested and takes only a narrowgauge.hf.Cache that is passed")


def must_stay(cache: Any, model: Any, config: Any) -> bool:
    """Whether it is not ours and cannot become so: the caller has it, or gets it for an attention that is not ours."""
    handed_back = config.return_dict_in_generate and model.get_decoder().config._attn_implementation != IMPLEMENTATION
    return not isinstance(cache, Cache) and bool(handed_back or getattr(cache, "_is_user_defined", False))


def read_sampling(
    processors: Any, criteria: Any, config: Any, prompt: int, vocabulary: int
) -> tuple[Sampling, list[int], int]:
    """The sampling, the stop tokens and the padding token."""
    for name in ("output_scores", "output_logits", "is_assistant"):
        if getattr(config, name) and (config.return_dict_in_generate or name == "is_assistant"):
            raise Obstacle(name)
    stops = []
    for criterion in criteria:
        if type(criterion) is hf.EosTokenCriteria and criterion.eos_token_id.ndim == 1:
            stops += criterion.eos_token_id.tolist()
        elif type(criterion) is not hf.MaxLengthCriteria:
            raise Obstacle(type(criterion).__name__)
    sampling, later = Sampling(draws=bool(config.do_sample)), iter(PROCESSORS)
    for processor in processors:
        if type(processor) not in later or not _is_plain(processor, stops, prompt):
            raise Obstacle(type(processor).__name__)
        fields = PROCESSORS[type(processor)](processor, prompt)
        sampling = sampling._replace(**fields | {"fewest": max(sampling.fewest, fields.get("fewest", 0))})
    pad = 0 if not stops or config._pad_token_tensor is None else int(config._pad_token_tensor)
    if not 0 <= pad < vocabulary:
        raise Obstacle("a padding token outside the vocabulary")
    if sampling.top_k is not None and sampling.top_k >= vocabulary:
        sampling = sampling._replace(top_k=None)
    return sampling, [token for token in stops if 0 <= token < vocabulary], pad


def _ignored(penalty: Any, prompt: int) -> int | torch.Tensor:
    ignored = 0 if penalty.prompt_ignore_length is None else penalty.prompt_ignore_length
    if (torch.as_tensor(ignored) > prompt).any():
        raise Obstacle("a repetition penalty that ignores new tokens")
    return ignored


def _is_plain(processor: Any, stops: list[int], prompt: int) -> bool:
    """As `generate` makes it. A caller's own may have other settings."""
    usual = {"filter_value": -torch.inf, "min_tokens_to_keep": 1, "prompt_length_to_skip": prompt}
    if any(getattr(processor, name, value) != value for name, value in usual.items()):
        return False
    return not hasattr(processor, "eos_token_id") or processor.eos_token_id.flatten().tolist() == stops
