"""Compile through Triton's cache on disk, which trusts its files even after a crash has cut them short."""

import hashlib
import struct
from contextlib import suppress
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import compiler

_ELF_HEADER = struct.Struct("<4s28xQQ6xHHHH")


def compile_checked(source: Any, target: GPUTarget, options: dict[str, Any]) -> Any:
    """`triton.compile`, except that a damaged cache entry is rebuilt."""
    with suppress(ValueError, KeyError, OSError):  # a file of the entry is unreadable or gone
        compiled = triton.compile(source, target, options)
        if _is_whole(compiled.kernel):
            return compiled
    _forget(source, target, options)
    return triton.compile(source, target, options)


def _is_whole(cubin: bytes) -> bool:
    """A cubin is an ELF file that ends with its tables of sections and segments."""
    if len(cubin) < _ELF_HEADER.size:
        return False
    magic, segments_at, sections_at, segment_size, segments, section_size, sections = _ELF_HEADER.unpack_from(cubin)
    end = max(segments_at + segment_size * segments, sections_at + section_size * sections)
    return magic == b"\x7fELF" and len(cubin) >= end


def _forget(source: Any, target: GPUTarget, options: dict[str, Any]) -> None:
    """Empty the entry's list of files. Deleting them would break other processes that are reading or writing it."""
    backend = compiler.make_backend(target)
    variables = compiler.get_cache_invalidating_env_vars()
    key = compiler.get_cache_key(source, backend, backend.parse_options(options), variables)
    compiler.get_cache_manager(hashlib.sha256(key.encode()).hexdigest()).put_group(f"{source.name}.json", {})
