"""`Engine`: runs a decoder over a `History`, with a CUDA graph for each store's one-token steps."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ..attention.rope import Rope
from ..runtime.replay import CAPTURING, Replay
from .history import History, arrange
from .layers import Layer, run_layers
from .norms import Norm
from .products import Affine, project
from .sampler import SLOTS, Sampler, Sampling
from .step import Step
from .store import Form, Store, bucket

SPARE_SHARE = 16  # of the GPU's memory, at most 1 / this stays behind in stores, to keep their graphs
Optional = torch.Tensor | None


class Decoder(NamedTuple):
    embed: Callable[[torch.Tensor], torch.Tensor]
    layers: tuple[Layer, ...]
    norm: Norm
    head: tuple[Affine, ...]
    softcap: float | None  # of the logits
    ropes: tuple[Callable[[torch.Tensor], Rope], ...]  # from the positions that a table must have
    form: Form


class _Fixtures:
    """What a store's graphs read and write, beside the store."""

    @torch.inference_mode(False)
    def __init__(self, decoder: Decoder, store: Store) -> None:
        self.ropes = [make(store.positions) for make in decoder.ropes]
        self.tokens = store.lengths.new_zeros(store.rows, dtype=torch.int64)
        self.sampler = Sampler(store.rows, decoder.head[0].weight.shape[0], self.tokens)
        self.replays: dict[Any, Replay] = defaultdict(Replay)


class Engine:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._fixtures: WeakKeyDictionary[Store, _Fixtures] = WeakKeyDictionary()
        self._spares: dict[tuple[Form, int, Any], Store] = {}

    def supply(self, form: Form, batch: int, tokens: int) -> Store:
        spare = self._spares.pop(_key(form, bucket(batch)), None)
        if spare is None or spare.capacity < tokens:
            del spare
            return Store(form, batch, tokens)
        spare.beams = None
        return spare

    def recycle(self, store: Store) -> None:
        """For a store that nothing else will use."""
        if store.form.device.type == "cuda":
            room = torch.cuda.get_device_properties(store.form.device).total_memory // SPARE_SHARE
            self._spares[_key(store.form, store.rows)] = store
            for key, spare in reversed(list(self._spares.items())):  # the latest first
                if spare.nbytes > room:
                    self._spares.pop(key, None)
                else:
                    room -= spare.nbytes

    def _fixtures_of(self, store: Store) -> _Fixtures:
        if store not in self._fixtures:
            self._fixtures[store] = _Fixtures(self.decoder, store)
        return self._fixtures[store]

    def _logits(self, ids: torch.Tensor, step: Step, store: Store, order: Optional, keep: int) -> torch.Tensor:
        embed, layers, last_norm, head, softcap, *_ = self.decoder
        x, norm = run_layers(embed(arrange(ids, order)), layers, last_norm, step, self._fixtures_of(store).ropes)
        x = arrange(x.view(*ids.shape, -1), order, back=True)[:, -keep:]
        logits = project(x.flatten(0, 1).contiguous(), head, norm).unflatten(0, x.shape[:2])
        return logits if softcap is None else logits.div_(softcap).tanh_().mul_(softcap)

    def forward(self, history: History, form: Form, ids: torch.Tensor, mask: Optional, keep: int) -> torch.Tensor:
        """The logits of the last `keep` of `[batch, new]` tokens, or of all for 0."""
        if mask is None and ids.shape == (history.batch, 1) and history.width:
            self._fixtures_of(history.reserve(1)).tokens[: len(ids)] = ids[:, 0]
            return self._next(history, None)[: len(ids)].clone()
        step, order = history.begin(form, *ids.shape, mask)  # type: ignore[call-arg]
        logits = self._logits(ids, step, history.reserve(0), order, keep)
        history.end()
        return logits

    def _next(self, history: History, sampler: Sampler | None) -> torch.Tensor:
        store = history.reserve(1)
        fixtures = self._fixtures_of(store)

        def step() -> torch.Tensor:
            store.lengths.add_(store.live)
            rows, longest = (store.rows, None) if store.lengths.is_cuda else (history.batch, history.width + 1)
            logits = self._logits(fixtures.tokens[:rows, None], Step(store, rows, 1, longest), store, None, 1)
            if sampler is not None:
                sampler(logits[:, 0])
            return logits

        logits = fixtures.replays[store.beams is None, sampler and sampler.sampling.kind](step, store.form.device)
        history.width += 1
        return logits

    def sample(
        self, history: History, logits: torch.Tensor, prompts: torch.Tensor, sampling: Sampling, stops: list[int],
        pad: int, most: int,
    ) -> Generator[list[int], None, None]:  # fmt: skip
        """Up to `most` tokens for each row, from the prompts' last `logits` on. The device runs a step ahead."""
        fixtures, batch, device = self._fixtures_of(history.reserve(0)), len(prompts), logits.device
        sampler, captured = fixtures.sampler, (True, sampling.kind) in fixtures.replays
        sampler.begin(sampling, prompts, stops, pad)
        generator = torch.cuda.default_generators[device.index] if logits.is_cuda and sampling.draws else None
        queued: deque[tuple[Any, ...]] = deque()

        def queue(step: int) -> None:
            nonlocal sampler
            if step and (grown := self._fixtures_of(history.reserve(1)).sampler) is not sampler:
                sampler = grown.continuing(sampler)
            with CAPTURING:
                width, before = history.width, generator and generator.get_offset()
                sampler.draw()
                after = generator and generator.get_offset()
            self._next(history, sampler) if step else sampler(logits)
            done = torch.cuda.current_stream(device).record_event() if logits.is_cuda else None
            queued.append((done, sampler.reports[step % SLOTS, :batch], width, before, after))

        try:
            for step in range(most):
                if not queued:
                    queue(step)
                # The first token does not wait for a graph to be made.
                if logits.is_cuda and step + 1 < most and (step or captured):
                    queue(step + 1)
                done, report, *_ = queued.popleft()
                if done is not None:
                    done.synchronize()
                yield report.tolist()
        finally:
            if logits.is_cuda:  # the reports' memory must outlast their kernels
                torch.cuda.current_stream(device).synchronize()
            if queued:  # a step too many leaves no trace
                *_, width, before, after = queued[0]
                history.crop(width)
                if generator is not None and generator.get_offset() == after:  # or another thread has drawn since
                    generator.set_offset(before)


def _key(form: Form, rows: int) -> tuple[Form, int, Any]:
    """Work on a store may still be queued, so it stays with its stream."""
    return form, rows, torch.cuda.current_stream(form.device) if form.device.type == "cuda" else None
