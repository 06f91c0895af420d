"""`Cache`: our keys and values behind transformers' interface."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import transformers

from ..decoder.history import History
from ..decoder.store import Form
from .families import FAMILIES, has_latent_sizes

DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


class Arrival(NamedTuple):
    """A layer's new keys and values, on their way to our attention, which stores them. MLA's are latents and tails."""

    cache: "Cache"
    layer: int
    k: torch.Tensor
    v: torch.Tensor

    def __getattr__(self, name: str) -> NoReturn:
        calls = "narrowgauge.hf.rewire(model) and " * self.cache.latent + "model.set_attn_implementation('narrowgauge')"
        raise ValueError(f"the cache is narrowgauge's, so call {calls} first")


class _Layer(transformers.CacheLayerMixin):
    is_croppable, is_sliding, supports_early_init = True, False, False

    def __init__(self, history: History, index: int) -> None:
        self._history, self._index = history, index

    def read(self) -> Sequence[torch.Tensor | None]:
        return self._history.columns(self._index, 0) if self.is_initialized else (None, None)

    keys = property(lambda self: self.read()[0], doc="A copy, as transformers' own layers hold them.")
    values = property(lambda self: self.read()[1])
    dtype = property(lambda self: self._history.store and self._history.store.form.dtype)
    device = property(lambda self: self._history.store and self._history.store.form.device)
    is_initialized = property(lambda self: self._history.width > 0)

    def get_seq_length(self) -> int:
        return self._history.width

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._history.width + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("a layer of narrowgauge's cache cannot be written by itself; use the cache's update")

    lazy_initialization = update


class Cache(transformers.Cache):
    """For the attention implementation "narrowgauge". It grows as it must, and holds no padding.

    `dtype` is "fp8" or "int8", with a scale for each token and head, or None for the model's own.
    """

    latent = False  # whether it holds MLA's latents

    def __init__(self, config: Any, dtype: str | None = None) -> None:
        config = config.get_text_config()
        if config.model_type not in FAMILIES:
            raise ValueError(f"the model's type is {config.model_type}; it must be one of {', '.join(FAMILIES)}")
        self.latent = FAMILIES[config.model_type].latent
        if self.latent and not has_latent_sizes(config):
            raise ValueError(
                f"kv_lora_rank and qk_rope_head_dim are {config.kv_lora_rank} and {config.qk_rope_head_dim}; "
                "they must be multiples of 16, up to 512 and 64"
            )
        if dtype is not None and dtype not in list(DTYPES):
            raise ValueError(f"dtype is {dtype!r}; it must be 'fp8', 'int8' or None")
        self.history, self._dtype = History(), dtype
        self.session: Any = None  # while `generate` runs the fused pass on it
        super().__init__(layers=[_Layer(self.history, index) for index in range(config.num_hidden_layers)])

    def form(self, plain: Form) -> Form:
        return plain if self._dtype is None else plain._replace(stored=DTYPES[self._dtype])

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return (Arrival(self, layer_idx, key_states, value_states),) * 2

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """As a DynamicCache does, so that one can be made from this."""
        return ((*layer.read(), None) for layer in self.layers)

    def reset(self) -> None:
        self.history.clear()

    def crop(self, tokens_to_remove: int) -> None:
        """Drop -n tokens. A positive number is how many to keep."""
        count, width = int(tokens_to_remove), self.history.width
        self.history.crop(min(count, width) if count > 0 else max(width + count, 0))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self.history.width:
            self.history.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.history.batch, device="cpu").repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if self.history.width:
            self.history.keep(torch.arange(self.history.batch, device="cpu")[torch.as_tensor(indices).cpu()])
