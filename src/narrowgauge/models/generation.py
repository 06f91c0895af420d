"""How a rewired model generates: transformers' loops run on the fused pass, and ours replaces the plainest one.

A model with latent attention keeps its loops and modules, and gets our cache.
"""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.nn.modules import module as every_module
from transformers.generation import GenerateDecoderOnlyOutput

from ..decoder.engine import Engine
from ..nn.joined import JoinedLinear
from .cache import Cache
from .describe import Obstacle, describe, has_hooks
from .finite import refuse_non_finite
from .options import CACHE, check_autocast, check_inputs, check_latent_inputs, read_sampling
from .session import Session
from .snapshot import Snapshot

ENGINE = "_narrowgauge_engine"
LOOPS = ("_sample", "_beam_search", "_assisted_decoding")
logger = logging.getLogger("narrowgauge")


@cache
def _say_once(reason: str, taken: str = "ordinary loop") -> None:
    logger.warning(f"narrowgauge: generate takes transformers' {taken}, because of %s", reason)


def _engine(model: Any) -> Engine:
    """The last call's, with its graphs, unless something in the model was replaced since."""
    preparer = vars(model).get("prepare_inputs_for_generation")
    if "forward" in vars(model) or getattr(preparer, "__self__", preparer) not in (None, model):
        raise Obstacle("a wrapper around the model, such as an adapter")
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        raise Obstacle("hooks on every module")
    engine, snapshot, joins = vars(model).get(ENGINE, (None, None, ()))
    if snapshot is None or not snapshot.holds():
        vars(model).pop(ENGINE, None)
        engine = Engine(describe(model))
        joins = {layer.join for layer in model.modules() if isinstance(layer, JoinedLinear)}
        vars(model)[ENGINE] = engine, Snapshot(model), joins
    for join in joins:
        join.kept_bias()  # the layers' own may have been written to
    check_autocast(engine.decoder.form.dtype, engine.decoder.form.device)
    return engine  # type: ignore[no-any-return]


def _our_loop(
    session: Session, input_ids: torch.Tensor, processors: Any, criteria: Any, config: Any, arguments: dict[str, Any]
) -> Any:
    model, prompt = session.model, input_ids.shape[1]
    if has_hooks(model, harmless=refuse_non_finite):
        raise Obstacle("a hook on the model")
    choices = read_sampling(processors, criteria, config, prompt, model.lm_head.out_features)
    inputs = {name: value for name, value in arguments.items() if name not in ("streamer", "synced_gpus", "tokenizer")}
    logits = model._prefill(input_ids, config, inputs).logits[:, -1].contiguous()
    sequences = session.sample(
        input_ids, logits, max(criteria.max_length - prompt, 1), *choices, arguments.get("streamer")
    )
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE: session.cache})


def _reset_for_drafts(cache: Cache, input_ids: torch.Tensor) -> None:
    """That loop feeds the whole prompt, whatever is cached."""
    if cache.get_seq_length() < input_ids.shape[1]:
        cache.reset()


def _on_fused_pass(loop: Callable[..., Any]) -> Callable[..., Any]:
    samples = loop.__name__ == "_sample"

    @wraps(loop)
    def run(
        model: Any, input_ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
        **arguments: Any,
    ) -> Any:  # fmt: skip
        given = input_ids, logits_processor, stopping_criteria, generation_config
        try:
            check_inputs(model, input_ids, generation_config, arguments, not samples)
            session = Session(model, _engine(model), generation_config, arguments)
        except Obstacle as obstacle:
            _say_once(str(obstacle))
            session = None
        if session is None:
            return loop(model, *given, **arguments)
        with session:
            arguments[CACHE] = session.cache
            try:
                if samples:
                    return session.result(_our_loop(session, *given, arguments))
                if loop.__name__ == "_assisted_decoding":
                    _say_once("drafts")
                    _reset_for_drafts(session.cache, input_ids)
            except Obstacle as obstacle:
                _say_once(str(obstacle))
            return session.result(loop(model, *given, **arguments))

    return run


def _on_latent_cache(loop: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(loop)
    def run(
        model: Any, input_ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
        **arguments: Any,
    ) -> Any:  # fmt: skip
        if not isinstance(arguments.get(CACHE), Cache):
            try:
                check_latent_inputs(model, generation_config, arguments)
                arguments[CACHE] = Cache(model.config)
            except Obstacle as obstacle:
                _say_once(str(obstacle), "own attention")
        elif loop.__name__ == "_assisted_decoding":
            _reset_for_drafts(arguments[CACHE], input_ids)
        return loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **arguments)

    return run


def latent_overrides(base: Any) -> dict[str, Any]:
    """The methods of a subclass of `base`, whose attention is MLA."""
    return {name: _on_latent_cache(getattr(base, name)) for name in LOOPS}


def overrides(base: Any) -> dict[str, Any]:
    """The methods of a subclass of `base`."""

    @wraps(base.forward)
    def forward(model: Any, *inputs: Any, **options: Any) -> Any:
        session = getattr(options.get(CACHE), "session", None)
        if session is None or session.model is not model:
            return base.forward(model, *inputs, **options)
        return session.forward(*inputs, **options)

    return {name: _on_fused_pass(getattr(base, name)) for name in LOOPS} | {"forward": forward}
