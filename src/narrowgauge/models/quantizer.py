"""`NarrowgaugeConfig`, and the quantiser that `from_pretrained` makes for it."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints.settings import Reader
from ..nn.config import Weights, check_weights
from .experts import IMPLEMENTATION
from .load import Refusal, choose_device
from .rewire import rewire
from .selection import HEAD, check_skip
from .streaming import Stream


@register_quantization_config(IMPLEMENTATION)
class NarrowgaugeConfig(QuantizationConfigMixin):
    """Quantise a dense checkpoint as `from_pretrained` loads it. The arguments are those of `quantize_model`."""

    weights: Weights | None

    def __init__(self, weights: Weights = "int4", skip: str | Iterable[str] = (HEAD,)) -> None:
        check_weights(weights)
        self.quant_method, self.weights, self.skip = IMPLEMENTATION, weights, check_skip(skip)

    def to_dict(self) -> dict[str, Any]:
        """For logs. No checkpoint holds this config."""
        return {"quant_method": self.quant_method, "weights": str(self.weights), "skip": self.skip}


class LoadRequest(NarrowgaugeConfig):
    """What `load` asks for. It has taken the checkpoint's own settings out of the config, and made a `reader`."""

    def __init__(self, weights: Weights | None, skip: list[str], reader: Reader | None, device: torch.device) -> None:
        super().__init__(skip=skip)
        self.weights, self.reader, self.device = weights, reader, device


@register_quantizer(IMPLEMENTATION)
class Quantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        request = self.quantization_config
        if isinstance(request, LoadRequest):
            self.device = request.device
            return None
        if isinstance(device_map, str):  # a plan such as "auto", which would not count the layers that are set aside
            device_map = {"": choose_device(None)}
        places = {str(place) for place in (device_map or {"": "cpu"}).values()}
        if len(places) > 1 or "disk" in places:
            raise ValueError(f"device_map spreads the model over {sorted(places)}; it must name one device")
        self.device = choose_device(next(iter(device_map.values())) if device_map else "cpu")
        return device_map

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.float32 and self.device.type == "cuda" and self.quantization_config.weights is not None:
            warnings.warn("loading in bfloat16, because quantised layers take no float32 on a GPU", stacklevel=2)
            return torch.bfloat16
        return dtype

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        request, files = self.quantization_config, checkpoint_files or []
        if not isinstance(request, LoadRequest):  # what its caller lets transformers unpickle is quantised afterwards
            files = [file for file in files if file.endswith(".safetensors")]
        with _as_refusal():
            self.stream = Stream(model, files, getattr(request, "reader", None), request.weights, request.skip)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """The result is as `quantize_model` gives it, so nothing may mark it as another library's."""
        del model.hf_quantizer, model.config.quantization_config, model.quantization_method, model.is_quantized
        with _as_refusal():
            self.stream.finish(self.device)
        del self.stream
        return model if isinstance(self.quantization_config, LoadRequest) else rewire(model)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refusal(str(error)) from error
