"""Local model directories and lexicon files. A manifest identifies them by digest, which the cache maps to paths."""

import os
from pathlib import Path

from ...runtime.cache import read_cache_entry, write_cache_entry
from ...runtime.errors import VlarmorError
from ...runtime.files import hash_file, hash_json

_MODEL_SUFFIXES = ".safetensors", ".bin", ".json", ".txt", ".model"


def _hash_resource(path: Path) -> str | None:
    if not path.is_dir():
        return hash_file(path) if path.is_file() else None
    files = (file for file in sorted(path.glob("[!.]*")) if file.suffix in _MODEL_SUFFIXES)
    return hash_json([(file.name, hash_file(file)) for file in files])


def register_local_resource(name: str) -> str | None:
    """If `name` is a local path, record it in the cache under the digest of its content, and return the digest."""
    if digest := _hash_resource(Path(name)):
        write_cache_entry("locations", digest, os.fsencode(Path(name).absolute()))
    return digest


def find_local_resource(name: str, digest: str | None) -> str:
    """Return `name` or the registered path, whichever has `digest`. If `digest` is None, return `name`.

    Raises VlarmorError if neither matches.
    """
    if digest is None:
        return name
    for candidate in (name, os.fsdecode(read_cache_entry("locations", digest) or name)):
        if _hash_resource(Path(candidate)) == digest:
            return candidate
    raise VlarmorError(f"{name}: the shards were generated with this local path, which is not found or has changed")
