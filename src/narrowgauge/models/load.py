"""`load`: a transformers model from the Hub or a folder, quantised on its way to the device."""

import json
import os
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.readers import reader_for
from ..formats.int_format import FLOATS
from ..nn.config import Weights, check_weights
from .rewire import rewire
from .selection import HEAD, check_skip

# Where older tools keep a method's settings, instead of in config.json or as well.
SETTINGS_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}


class Refusal(ValueError):
    """Our own verdict on a checkpoint, which passes through transformers and needs no blame."""


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(f"{error}; install narrowgauge with its `models` extra: pip install '.[models]'") from error
    return transformers


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has no class for the host running out."""
    host = isinstance(error, RuntimeError) and "allocate memory" in str(error)
    return host or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def blame(problem: str) -> Iterator[None]:
    """Report a failure of transformers as `problem`, because a malformed file can make it raise any class."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError | ImportError | Refusal) or is_out_of_memory(error):
            raise
        reason = textwrap.shorten(str(error), 400, placeholder=" ...")  # some list every architecture
        raise ValueError(f"{problem} ({type(error).__name__}: {reason})") from error


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    weights: Weights | None = None,
    skip: str | Iterable[str] = (HEAD,),
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a causal language model, from a dense or a quantised checkpoint.

    `weights` and `skip` are those of `quantize_model`, and None keeps the checkpoint as it is, codes included.
    `device` defaults to the GPU if there is one. `dtype` defaults to the checkpoint's, or to bfloat16 where the
    quantised layers have no fast path for that. Only safetensors are read, and no code from the checkpoint runs
    without `trust_remote_code`.
    """
    return rewire(load_plain(name_or_folder, weights, skip, dtype, device, trust_remote_code))


def load_plain(
    name_or_folder: str | os.PathLike[str],
    weights: Weights | None,
    skip: str | Iterable[str],
    dtype: torch.dtype | None,
    device: torch.device | str | int | None,
    trust_remote_code: bool,
) -> Any:
    """`load`, without the fast path."""
    if weights is not None:
        check_weights(weights)
    skip, device = check_skip(skip), choose_device(device)
    _check_dtype(dtype, device, weights is not None)
    if type(trust_remote_code) is not bool:  # transformers takes None as leave to ask
        raise ValueError(f"trust_remote_code is {trust_remote_code!r}; it must be True or False")
    config = load_config(name_or_folder, trust_remote_code)
    from ..checkpoints.files import without_byte_order_marks
    from .quantizer import LoadRequest

    settings = _take_settings(config)
    _check_dtype(dtype, device, bool(settings))
    if dtype is None and (weights is not None or (settings and device.type == "cuda")):
        dtype = torch.float16 if device.type == "cuda" and config.dtype == torch.float16 else torch.bfloat16
    with (
        blame(f"the weights or settings of {name_or_folder} are damaged or unsupported"),
        without_byte_order_marks(name_or_folder) as source,
    ):
        model, report = import_transformers().AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            quantization_config=LoadRequest(weights, skip, reader_for(settings) if settings else None, device),
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the error below can name the tensor
        )
    _check_complete(report)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    return model.to(device)


def load_config(name_or_folder: str | os.PathLike[str], trust_remote_code: bool = False) -> Any:
    """A quantised checkpoint's has all its settings in `quantization_config`, and is refused if we cannot run it."""
    transformers = import_transformers()
    from ..checkpoints.files import without_byte_order_marks

    try:
        with (
            blame(f"the config.json of {name_or_folder} cannot be used"),
            without_byte_order_marks(name_or_folder) as source,
        ):
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
            settings = _take_settings(config)
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise OSError(f"cannot open {name_or_folder}; it must be a folder or a model on the Hub ({reason})") from error
    for method, file in SETTINGS_FILES.items():
        if settings.get("quant_method", method) == method and (path := _find(name_or_folder, file)):
            with blame(f"the {file} of {name_or_folder} cannot be used"):
                settings = {"quant_method": method} | json.loads(Path(path).read_bytes()) | settings
    if settings:
        reader_for(settings)
        config.quantization_config = settings
    if settings.get("quant_method") == "gptq":  # AutoGPTQ names its file after the settings
        stem = settings.get("model_file_base_name") or f"gptq_model-{settings['bits']}bit-{settings.get('group_size')}g"
        if _find(name_or_folder, file := f"{Path(str(stem)).name}.safetensors"):
            config.transformers_weights = file
    return config


def _find(name_or_folder: str | os.PathLike[str], file: str) -> str | None:
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return import_transformers().utils.cached_file(name_or_folder, file, **optional)


def _take_settings(config: Any) -> dict[str, Any]:
    """Out of the config, or transformers would want the package that wrote the checkpoint."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    return dict(found[0] or found[1] or {})


def _check_dtype(dtype: torch.dtype | None, device: torch.device, quantized: bool) -> None:
    allowed = FLOATS[:2] if quantized and device.type == "cuda" else FLOATS
    if dtype is not None and dtype not in allowed:
        raise ValueError(f"dtype is {dtype!r}; on {device} it must be {' or '.join(map(str, allowed))}")


def choose_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # PyTorch raises each for some absent backend
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device is {device!r}; it must be one that this machine has ({reason})") from error
    if chosen.type == "meta":
        raise ValueError(f"device is {device!r}; it must be one that holds data")
    return chosen


def _check_complete(report: dict[str, Any]) -> None:
    """transformers fills gaps with random numbers, and only warns."""
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"the checkpoint's {name} has shape {tuple(stored)}; it must be {tuple(wanted)}")
    # Not an error: sound checkpoints carry spare heads and vision towers that transformers' ignore rules miss.
    if unused := sorted(report["unexpected_keys"]):
        message = f"the model does not use {len(unused)} of the checkpoint's tensors, such as {unused[0]}"
        warnings.warn(f"{message}; check that config.json belongs to these weights", stacklevel=4)
