"""`Session`: one call of `generate` on the fused pass, from taking over its cache to handing that back."""

from contextlib import closing
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..decoder.engine import Engine
from ..decoder.sampler import Sampling
from ..decoder.store import Store
from .cache import Cache
from .finite import not_finite
from .options import CACHE, must_stay


class Session:
    """A DynamicCache that must stay one is copied into one of ours, and gets the new tokens at the end."""

    def __init__(self, model: Any, engine: Engine, config: Any, arguments: dict[str, Any]) -> None:
        self.model, self._engine, self._config, given = model, engine, config, arguments[CACHE]
        self.cache = given if isinstance(given, Cache) else Cache(model.config)
        self._foreign = given if must_stay(given, model, config) else None
        self._returned = given is self.cache or (config.return_dict_in_generate and self._foreign is None)
        self._form, self._mask = self.cache.form(engine.decoder.form), arguments.get("attention_mask")
        self._start, self._steady = given.get_seq_length(), False

    def __enter__(self) -> "Session":
        history = self.cache.history
        history.crop(history.width)  # an interrupted step may have counted its token on the device
        history.supply, history.expected = self._engine.supply, self._config.max_length or 0
        history.continues = self._returned
        if self._foreign is not None and self._start:
            layers = [(layer.keys, layer.values) for layer in self._foreign.layers[: self._form.layers]]
            whole = torch.ones(len(layers[0][0]), self._start, device="cpu")
            history.fill(self._form, layers, whole if self._mask is None else self._mask[:, : self._start])
        self.cache.session = self
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        history = self.cache.history
        self.cache.session, history.supply, history.expected = None, Store, 0
        if self._foreign is not None and error is None:
            for layer in range(self._form.layers):
                self._foreign.update(*history.columns(layer, self._start), layer)
        if not self._returned and history.store is not None and error is None:
            self._engine.recycle(history.store)
            history.clear()

    def result(self, outcome: Any) -> Any:
        if self._foreign is not None and not isinstance(outcome, torch.Tensor):
            outcome[CACHE] = self._foreign
        return outcome

    @torch.compiler.disable
    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None, logits_to_keep: int = 0, **_: Any) -> Any:
        # After the prompt a mask only gains ones, and reading it would wait for the device.
        mask = None if self._steady else attention_mask
        self._steady = self._config.prefill_chunk_size is None
        ids = input_ids.to(self._form.device)
        logits = self._engine.forward(self.cache.history, self._form, ids, mask, logits_to_keep)
        return CausalLMOutputWithPast(logits=logits, **{CACHE: self.cache})

    def sample(
        self, input_ids: torch.Tensor, logits: torch.Tensor, most: int, sampling: Sampling, stops: list[int], pad: int,
        streamer: Any,
    ) -> torch.Tensor:  # fmt: skip
        """The prompts and their answers."""
        columns, going, stopping = [], range(len(input_ids)), set(stops)
        prompts = input_ids.to(logits.device)
        with closing(self._engine.sample(self.cache.history, logits, prompts, sampling, stops, pad, most)) as steps:
            for tokens in steps:
                if min(tokens) < 0:
                    raise not_finite(self._form.dtype)
                columns.append(tokens)
                if streamer is not None:
                    streamer.put(torch.tensor(tokens, device="cpu"))
                if not (going := [row for row in going if tokens[row] not in stopping]):  # type: ignore[assignment]
                    break
        if streamer is not None:
            streamer.end()
        return torch.cat([input_ids, torch.tensor(columns, device=input_ids.device).T], 1)
