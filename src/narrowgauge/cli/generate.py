"""Answer a prompt with a quantised model, and report its speed and memory."""

import argparse
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..models.experts import QuantizedExperts
from ..models.finite import refuse_non_finite
from ..models.load import blame, import_transformers, load, load_config
from ..nn import QuantizedLinear
from ..nn.config import PRESETS
from ..nn.joined import JoinedLinear

# Logits are divided by the temperature in fp32, which must neither overflow nor give NaN.
COLDEST, HOTTEST = 1e-6, 1e6
# What is taken from a checkpoint's generation settings. The others choose ways to decode, such as beams and drafts,
# that cannot be streamed and timed token by token.
SETTINGS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id"),
    *("stop_strings", "min_length", "min_new_tokens"),
    *("top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    # Before Python 3.13, nargs="?" would not accept the prompt after an option.
    add("prompt", metavar="[prompt]", default="-", help="read from standard input if absent or -").required = False
    add("--weights", choices=(*PRESETS, "none"), help="default: int8, or none for a quantised checkpoint")
    add("--cache", choices=("fp8", "int8"), help="halves the memory of keys and values")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--device", help="such as cpu or cuda:1; default: the GPU if there is one")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="of activations; default: a fast one")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def run(args: argparse.Namespace) -> int:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens is {args.max_new_tokens}; it must be at least 1")
    if args.temperature != 0 and not COLDEST <= args.temperature <= HOTTEST:
        raise ValueError(f"--temperature is {args.temperature}; it must be 0, or from {COLDEST:g} to {HOTTEST:g}")
    if args.seed is not None and not -(2**63) <= args.seed < 2**64:
        raise ValueError(f"--seed is {args.seed}; it must fit in 64 bits")
    prompt = read_prompt(args.prompt)

    transformers = import_transformers()
    transformers.logging.set_verbosity_error()  # what matters in its warnings is reported below or by `load`
    # The prompt is checked before the weights are downloaded.
    whole_config = load_config(args.model, args.trust_remote_code)
    config, cache = whole_config.get_text_config(), None
    if args.cache:
        from ..models.cache import Cache

        cache = Cache(config, args.cache)
    context = getattr(config, "max_position_embeddings", None) or sys.maxsize
    tokenizer = load_tokenizer(args.model, args.trust_remote_code)
    with blame(f"the {'chat template' if tokenizer.chat_template else 'tokenizer'} of {args.model} refused the prompt"):
        tokens = encode(tokenizer, prompt)
    if not 0 < tokens.shape[1] < context:
        raise ValueError(f"the prompt has {tokens.shape[1]} tokens; this model takes from 1 to {context - 1}")
    if (highest := int(tokens.max())) >= getattr(config, "vocab_size", sys.maxsize):
        raise ValueError(f"the tokenizer gave token {highest}; this model has only {config.vocab_size}")
    weights = args.weights or ("none" if getattr(whole_config, "quantization_config", None) else "int8")
    model = load(
        args.model,
        weights=None if weights == "none" else weights,
        dtype=args.dtype and getattr(torch, args.dtype),
        device=args.device,
        trust_remote_code=args.trust_remote_code,
    )

    if args.seed is not None:
        torch.manual_seed(args.seed)
    clock = TokenClock(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    with blame_settings(args.model):
        most = min(args.max_new_tokens, context - tokens.shape[1])
        answer(model, tokens, clock, most, args.temperature, tokenizer, cache)
    before, after = weight_bytes(model)
    print(f"\n{clock.summary()} on {model.device}", file=sys.stderr)
    print(f"weights: {before / 1e6:,.1f} MB before, {after / 1e6:,.1f} MB after", file=sys.stderr)
    return 0


def read_prompt(argument: str) -> str:
    try:
        prompt = argument
        if argument == "-" and not sys.stdin.isatty():
            # An editor's byte-order mark, line endings and last newline would all become tokens.
            prompt = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        prompt.encode()  # Python passes undecodable bytes on as surrogates
    except UnicodeError as error:
        raise ValueError("the prompt is not valid UTF-8; convert it first") from error
    if prompt.strip() in ("", "-"):
        raise ValueError("the prompt is empty; give it after the model's name or on standard input")
    return prompt


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    with blame(f"the tokenizer files of {name} are missing or damaged"):
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Without its files, transformers builds a tokenizer of special tokens and at most a word separator.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
        raise ValueError(f"the tokenizer files of {name} are missing or hold no vocabulary; add its tokenizer.json")
    return tokenizer


def encode(tokenizer: Any, prompt: str) -> torch.Tensor:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt").input_ids
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids


@contextmanager
def blame_settings(name: str) -> Iterator[None]:
    """transformers checks few of a checkpoint's generation settings, and a wrong one fails wherever it is used."""
    try:
        yield
    except Exception as error:
        calls = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        # The model or the streamer failed, or the GPU did, which is reported by whatever call comes next.
        if calls & {"forward", "refuse_non_finite", "sample", "put", "end"} or isinstance(
            error, torch.AcceleratorError
        ):
            raise
        with blame(f"the generation settings of {name} cannot be used; check its generation_config.json"):
            raise


@torch.inference_mode()
def answer(
    model: Any,
    tokens: torch.Tensor,
    streamer: Any,
    max_new_tokens: int,
    temperature: float = 0.0,
    tokenizer: Any = None,
    cache: Any = None,
) -> None:
    """The model keeps only its `SETTINGS`. The `tokenizer` serves a checkpoint that has stop strings."""
    from ..models.options import CACHE

    kept = {name: value for name in SETTINGS if (value := getattr(model.generation_config, name)) != []}
    model.generation_config = import_transformers().GenerationConfig(**kept)
    tokens = tokens.to(model.device)
    with model.register_forward_hook(refuse_non_finite):
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max_new_tokens,
            do_sample=temperature > 0,
            temperature=temperature or None,
            streamer=streamer,
            tokenizer=tokenizer,
            **({} if cache is None else {CACHE: cache}),
        )


class TokenClock:
    """A transformers streamer that times each token on its way to another."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.streamer.put(tokens)

    def end(self) -> None:
        self.streamer.end()

    def first_token_seconds(self) -> float:
        return self.times[1] - self.times[0]

    def tokens_per_second(self) -> float:
        """From the second token on, because the first two wait for the prompt and for kernels to compile."""
        return (len(self.times) - 3) / (self.times[-1] - self.times[2])

    def summary(self) -> str:
        count = len(self.times) - 1
        rate = f", then {self.tokens_per_second():.1f} tokens/s" if count > 2 else ""
        return f"{count} token{'s' * (count > 1)}: the first in {self.first_token_seconds():.2f} s{rate}"


def weight_bytes(model: Any) -> tuple[int, int]:
    """What the model's weights would take unquantised, in its present dtype, and what they take now."""
    dense = sum(parameter.nbytes for parameter in model.parameters())
    quantized = set()
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            quantized.add(module.join.weight if isinstance(module, JoinedLinear) else module.weight)
        elif isinstance(module, QuantizedExperts):
            quantized |= {module.gate_up_proj, module.down_proj}
    before = sum(weight.shape.numel() * model.dtype.itemsize for weight in quantized)
    return dense + before, dense + sum(weight.nbytes for weight in quantized)
