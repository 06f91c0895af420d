"""What a rewired model does differently: transformers' loops run on the fused pass, and our loop replaces its plainest."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from ..decoder.engine import Engine
from .describe import Obstacle, describe, has_hooks, same_memory
from .families import family_of
from .finite import refuse_non_finite
from .options import CACHE, check_inputs, read_sampling
from .session import Session

ENGINE = "_narrowgauge_engine"
logger = logging.getLogger("narrowgauge")


@cache
def _say_once(reason: str) -> None:
    logger.warning("narrowgauge: generate takes transformers' ordinary loop, because of %s", reason)


def _engine(model: Any) -> Engine:
    """The model is read again for each call, because anything in it may have been replaced."""
    preparer = vars(model).get("prepare_inputs_for_generation")
    if "forward" in vars(model) or getattr(preparer, "__self__", preparer) not in (None, model):
        raise Obstacle("a wrapper around the model, such as an adapter")
    family = family_of(model)
    assert family is not None
    decoder, engine = describe(model, family), vars(model).get(ENGINE)
    if engine is None or not same_memory(engine.decoder, decoder):
        engine = vars(model)[ENGINE] = Engine(decoder)
    return engine


def _our_loop(
    session: Session, input_ids: torch.Tensor, processors: Any, criteria: Any, config: Any, arguments: dict[str, Any]
) -> Any:
    model, prompt = session.model, input_ids.shape[1]
    if has_hooks(model, harmless=refuse_non_finite):
        raise Obstacle("a hook on the model")
    choices = read_sampling(processors, criteria, config, prompt, model.lm_head.out_features)
    inputs = {name: value for name, value in arguments.items() if name not in ("streamer", "synced_gpus", "tokenizer")}
    logits = model._prefill(input_ids, config, inputs).logits[:, -1].contiguous()
    sequences = session.sample(input_ids, logits, criteria.max_length - prompt, *choices, arguments.get("streamer"))
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE: session.cache})


def _on_fused_pass(loop: Callable[..., Any]) -> Callable[..., Any]:
    samples = loop.__name__ == "_sample"

    @wraps(loop)
    def run(
        model: Any, input_ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
        **arguments: Any,
    ) -> Any:  # fmt: skip
        given = input_ids, logits_processor, stopping_criteria, generation_config
        try:
            check_inputs(input_ids, generation_config, arguments, not samples)
            session = Session(model, _engine(model), generation_config, arguments)
        except Obstacle as obstacle:
            _say_once(str(obstacle))
            session = None
        if session is None:
            vars(model).pop(ENGINE, None)  # it may hold weights that are gone
            return loop(model, *given, **arguments)
        with session:
            arguments[CACHE] = session.cache
            try:
                if samples:
                    return session.result(_our_loop(session, *given, arguments))
                if loop.__name__ == "_assisted_decoding":
                    _say_once("drafts")
            except Obstacle as obstacle:
                _say_once(str(obstacle))
            return session.result(loop(model, *given, **arguments))

    return run


def overrides(base: Any) -> dict[str, Any]:
    """The methods of a subclass of `base`."""

    @wraps(base.forward)
    def forward(model: Any, *inputs: Any, **options: Any) -> Any:
        session = getattr(options.get(CACHE), "session", None)
        if session is None or session.model is not model:
            return base.forward(model, *inputs, **options)
        return session.forward(*inputs, **options)

    loops = {name: _on_fused_pass(getattr(base, name)) for name in ("_sample", "_beam_search", "_assisted_decoding")}
    return loops | {"forward": forward}
