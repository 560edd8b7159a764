"""A checksummed disk cache for values that can be recomputed."""

import hashlib
from collections.abc import Callable

from safetensors.torch import load, save
from torch import Tensor

from .distributed import run_on_main_process
from .errors import VlarmorError
from .files import atomic_write, get_cache_path
from .logging import get_logger

logger = get_logger(__name__)

Tensors = dict[str, Tensor]
_CHECKSUM_BYTES = 32


def read_cache_entry(category: str, key: str) -> bytes | None:
    """Return the payload cached under `category` and `key`, or None if it is missing, unreadable or corrupt."""
    path = get_cache_path(category, f"{key}.bin")
    try:
        with path.open("rb") as file:
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if hashlib.sha256(payload).digest() != checksum:
        logger.warning(f"The cache entry {path} fails its checksum, so it is computed again.")
        return None
    return payload


def write_cache_entry(category: str, key: str, payload: bytes) -> None:
    """Cache `payload` under `category` and `key`. A failed write only warns, because the caller has the value."""
    path = get_cache_path(category, f"{key}.bin")
    try:
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines([hashlib.sha256(payload).digest(), payload])
    except (OSError, VlarmorError) as error:
        logger.warning(f"The cache entry {path} could not be written: {error}")


def get_or_compute_tensors(category: str, key: str | None, compute: Callable[[], Tensors]) -> Tensors:
    """Return the CPU tensors cached under `key`, or call `compute` and cache its result. A None `key` disables caching.

    Every rank must call this, except inside `single_process_scope`.
    """
    if key is None:
        return compute()
    if (payload := run_on_main_process(lambda: read_cache_entry(category, key))) is not None:
        return load(payload)
    tensors = compute()
    run_on_main_process(lambda: write_cache_entry(category, key, save(tensors)))
    return tensors
