"""How a rewired model generates: transformers' loops run on the fused pass, and ours replaces the plainest one."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.nn.modules import module as every_module
from transformers.generation import GenerateDecoderOnlyOutput

from ..decoder.engine import Engine
from ..nn.joined import JoinedLinear
from .describe import Obstacle, describe, has_hooks
from .finite import refuse_non_finite
from .options import CACHE, check_inputs, read_sampling
from .session import Session
from .snapshot import Snapshot

ENGINE = "_narrowgauge_engine"
logger = logging.getLogger("narrowgauge")


@cache
def _say_once(reason: str) -> None:
    logger.warning("narrowgauge: generate takes transformers' ordinary loop, because of %s", reason)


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
    _, _, _, dtype, device, _ = engine.decoder.form
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        raise Obstacle("autocast to another dtype")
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
                    if session.cache.get_seq_length() < input_ids.shape[1]:
                        session.cache.reset()  # that loop feeds the whole prompt, whatever is cached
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
