"""A checkpoint's files: safetensors that are read one tensor at a time, and JSON as editors save it."""

import codecs
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

DENSE = ("F64", "F32", "F16", "BF16")


class Shards:
    def __init__(self, paths: Iterable[str]) -> None:
        self._files: dict[str, Any] = {}
        self.layers: dict[str, list[str]] = defaultdict(list)  # the last parts of the names, under the rest
        for path in paths:
            file = _open(Path(path))
            self._files |= dict.fromkeys(file.keys(), file)
        for key in self._files:
            layer, _, leaf = key.rpartition(".")
            self.layers[layer].append(leaf)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def holds_codes(self, key: str) -> bool:
        return key in self and self._files[key].get_slice(key).get_dtype() not in DENSE

    def read(self, key: str) -> torch.Tensor:
        return self._files[key].get_tensor(key)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing{_first_listed(path)}")
    try:
        return safe_open(path, "pt", backend="pread")  # the pages of a mapped file would stay in memory
    except SafetensorError as error:
        if cut := _first_cut(path):
            raise ValueError(f"{path} is cut short at {cut}; download or copy it again") from error
        raise ValueError(f"{path} is damaged or is not a safetensors file{_first_listed(path)} ({error})") from error


def _first_cut(path: Path) -> str | None:
    """The first tensor that runs past the end of the file, which safetensors does not name."""
    size = path.stat().st_size - 8
    with path.open("rb") as file, suppress(ValueError, LookupError, TypeError, AttributeError):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length)) if length <= size else {}
        ends = sorted((entry["data_offsets"][1], key) for key, entry in header.items() if key != "__metadata__")
        return next((key for end, key in ends if length + end > size), None)
    return None


def _first_listed(path: Path) -> str:
    index = path.with_name("model.safetensors.index.json")
    listed = json.loads(index.read_bytes())["weight_map"] if index.is_file() else {}
    return next((f"; it must hold {key}" for key, name in listed.items() if name == path.name), "")


@contextmanager
def without_byte_order_marks(name_or_folder: str | os.PathLike[str]) -> Iterator[str]:
    """A stand-in for a folder whose JSON has such marks. transformers rejects those files, or silently ignores them."""
    folder = Path(name_or_folder)
    marked = [path for pattern in ("*.json", "*.jinja") for path in folder.glob(pattern) if _is_marked(path)]
    if not marked:
        yield os.fspath(name_or_folder)
        return
    with tempfile.TemporaryDirectory() as clean:
        for path in folder.iterdir():
            if path in marked:
                Path(clean, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(clean, path.name).symlink_to(path.absolute())
        yield clean


def _is_marked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    return False
