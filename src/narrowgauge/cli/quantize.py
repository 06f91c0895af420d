"""Quantise a model, and write a checkpoint that transformers opens too."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..models.load import blame, import_transformers, load_config, load_plain
from ..models.selection import HEAD, TOWER
from ..nn.config import PRESETS

TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("out", help="the folder to write")
    add("--weights", choices=PRESETS, default="int4", help="default: %(default)s")
    add("--skip", nargs="*", metavar="NAME", help=f"modules to leave, maybe none; default: {HEAD}")
    add("--overwrite", action="store_true", help="replace a checkpoint that is in that folder")
    add("--device", help="such as cpu or cuda:1; default: the GPU if there is one")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="of scales and dense layers; default: a fast one")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")


def run(args: argparse.Namespace) -> int:
    out = Path(args.out).resolve()
    check_target(out, args)
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()  # what matters in its warnings is reported by `load`
    config = load_config(args.model, args.trust_remote_code)
    skip = [HEAD, *[TOWER] * (config.model_type == "gemma3")] if args.skip is None else args.skip
    with replacing(out, args) as folder:
        copy_tokenizer(args.model, folder, args.trust_remote_code)
        dtype = args.dtype and getattr(torch, args.dtype)
        save(load_plain(args.model, args.weights, skip, dtype, args.device, args.trust_remote_code), folder)
    size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
    print(f"wrote {args.out}: {size / 1e6:,.1f} MB of weights", file=sys.stderr)
    return 0


def check_target(out: Path, args: argparse.Namespace) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise ValueError(f"{args.out} is a file; it must be a folder, or not exist")
    held = {"the working directory": Path.cwd(), "the model": Path(args.model).resolve()}
    for what, path in held.items():
        if path.exists() and path.is_relative_to(out):
            raise ValueError(f"{args.out} holds {what}; it must be another folder, as it is replaced whole")
    if os.path.ismount(out):
        raise ValueError(f"{args.out} is a mount point; it must be a folder inside it, as it is replaced whole")
    if any(out.iterdir()):
        if not args.overwrite:
            raise ValueError(f"{args.out} exists and is not empty; choose another folder, or pass --overwrite")
        if not (out / "config.json").is_file():
            raise ValueError(f"{args.out} has no config.json; for --overwrite it must hold a checkpoint")


@contextmanager
def replacing(out: Path, args: argparse.Namespace) -> Iterator[Path]:
    """A new folder, which takes the place of `out` only once it is complete."""
    out.parent.mkdir(parents=True, exist_ok=True)
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # or nothing would clean up
    try:
        with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent) as work:
            new, old = Path(work, "new"), Path(work, "old")
            new.mkdir()
            yield new
            check_target(out, args)  # quantising can take long
            try:
                if out.exists():
                    out.rename(old)
                new.rename(out)
            finally:
                if old.exists() and not out.exists():
                    old.rename(out)
    finally:
        signal.signal(signal.SIGTERM, handler)


def copy_tokenizer(name: str, folder: Path, trust_remote_code: bool) -> None:
    from ..checkpoints.files import without_byte_order_marks

    if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in TOKENIZER_FILES):
        warnings.warn(f"{name} has no tokenizer, so the result has none", stacklevel=1)
        return
    with blame(f"the tokenizer files of {name} are missing or damaged"), without_byte_order_marks(name) as source:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        tokenizer.save_pretrained(folder)


def save(model: Any, folder: Path) -> None:
    """This uses the model up, so that its weights are never held twice."""
    from safetensors import SafetensorError

    model.hf_quantizer.consumes = True
    # transformers refuses to save settings that it loads, such as a temperature without sampling.
    generation, model.generation_config = model.generation_config, import_transformers().GenerationConfig()
    try:
        model.save_pretrained(folder, max_shard_size="5GB")
    except SafetensorError as error:
        raise OSError(f"cannot write the weights ({error})") from error
    generation.to_json_file(folder / "generation_config.json")
    for file in folder.glob("*.safetensors"):  # safetensors lets only the owner read, whatever the umask
        shutil.copymode(folder / "config.json", file)
