"""`load`: a transformers model from the Hub or a folder, quantised on its way to the device."""

import os
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..formats.int_format import FLOATS
from ..nn.config import Weights, check_weights
from .quantize import refuse_foreign_quantization, replace_layers
from .rewire import rewire
from .selection import HEAD, check_skip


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
        if isinstance(error, OSError | ImportError) or is_out_of_memory(error):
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
) -> Any:
    """Load a causal language model. `weights` and `skip` are those of `quantize_model`, and None quantises nothing.

    `device` defaults to the GPU if there is one. `dtype` defaults to the checkpoint's, or to bfloat16 where the
    quantised layers have no fast path for that. Only safetensors are read, and no code from the checkpoint runs.
    """
    if weights is not None:
        check_weights(weights)
    skip = check_skip(skip)
    device = _choose_device(device)
    allowed = FLOATS[:2] if weights is not None and device.type == "cuda" else FLOATS
    if dtype is not None and dtype not in allowed:
        raise ValueError(f"dtype is {dtype!r}; on {device} it must be {' or '.join(map(str, allowed))}")
    transformers = import_transformers()
    config = load_config(name_or_folder)
    if dtype is None and weights is not None:
        dtype = torch.float16 if device.type == "cuda" and config.dtype == torch.float16 else torch.bfloat16
    with blame(f"the weights or settings of {name_or_folder} are damaged or unsupported"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name_or_folder,
            config=config,
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the error below can name the tensor
        )
    _check_complete(report)
    if weights is not None:
        progress = partial(transformers.utils.logging.tqdm, desc="Quantising", unit="layer")
        replace_layers(model, weights, skip, device, progress)
    return rewire(model.to(device))


def load_config(name_or_folder: str | os.PathLike[str]) -> Any:
    try:
        with blame(f"the config.json of {name_or_folder} cannot be used"):
            config = import_transformers().AutoConfig.from_pretrained(name_or_folder, trust_remote_code=False)
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise OSError(f"cannot open {name_or_folder}; it must be a folder or a model on the Hub ({reason})") from error
    refuse_foreign_quantization(config)
    refuse_foreign_quantization(config.get_text_config())
    return config


def _choose_device(device: torch.device | str | int | None) -> torch.device:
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
        warnings.warn(f"{message}; check that config.json belongs to these weights", stacklevel=3)
