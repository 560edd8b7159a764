"""Atomic writes, JSON files, content hashes and cache paths."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from filelock import FileLock
from platformdirs import user_cache_path

from .errors import VlarmorError, wrap_errors
from .redaction import escape_control_characters
from .storage import StoragePath, make_directory, remove_path

if TYPE_CHECKING:
    from upath import UPath

PathType = TypeVar("PathType", Path, "UPath")
UNFINISHED_MARKER = ".unfinished"
"""Exists in a remote directory while its files are being uploaded."""
_MIN_FREE_BYTES = 1 << 20
"""A disk with less free space than this counts as full."""


def _make_temporary_path(path: PathType) -> PathType:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def translate_disk_full_error(path: Path) -> Iterator[None]:
    """Re-raise any exception as VlarmorError if the disk of `path` is full, as libraries report that in many ways."""
    try:
        yield
    except Exception as error:
        if shutil.disk_usage(path.parent).free < _MIN_FREE_BYTES:
            raise VlarmorError(f"{path}: the disk is full. Free space, then rerun the command to resume.") from error
        raise


@contextmanager
def atomic_write(path: StoragePath, completion_marker: str = "") -> Iterator[Path]:
    """Yield a temporary local path for a file or directory, and move it to `path` when the block succeeds.

    Remote storage cannot rename a directory, so its files are uploaded one by one. `completion_marker` names the file
    that marks the directory as complete; it is uploaded after the others.
    """
    make_directory(path.parent)
    if not isinstance(path, Path):
        with TemporaryDirectory() as staging_directory:
            staged_path = Path(staging_directory, path.name)
            with translate_disk_full_error(staged_path):
                yield staged_path
                _upload_path(staged_path, path, completion_marker)
        return
    temporary_path = _make_temporary_path(path)
    try:
        with translate_disk_full_error(path):
            yield temporary_path
            for written_path in [temporary_path, *temporary_path.rglob("*")]:
                if written_path.is_file():
                    with written_path.open("rb+") as file:
                        os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def _upload_path(staged_path: Path, path: "UPath", completion_marker: str) -> None:
    with wrap_errors(path, Exception):
        if staged_path.is_file():
            temporary_path = _make_temporary_path(path)
            path.fs.put_file(str(staged_path), temporary_path.path)
            path.fs.mv(temporary_path.path, path.path)
            return
        make_directory(path)
        (path / UNFINISHED_MARKER).write_bytes(b"")
        for entry in sorted(staged_path.iterdir(), key=lambda entry: entry.name == completion_marker):
            _upload_path(entry, path / entry.name, completion_marker)
        remove_path(path / UNFINISHED_MARKER)


def download_to_cache(path: "UPath") -> Path:
    """Return the path of a cached copy of the current content of the remote file or directory `path`.

    Raises VlarmorError if `path` does not exist or the download fails.
    """
    with wrap_errors(path, Exception):
        file_infos: Any = path.fs.find(path.path, detail=True)
        if not (names := sorted(file_infos)):
            raise VlarmorError(f"{path}: does not exist")
        version = hash_json(str(path), [(name, path.fs.ukey(name)) for name in names])
        cache_directory = get_cache_path("mirrors", version[:16])
        cache_directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{cache_directory}.lock"):  # All ranks call this concurrently; only one downloads.
            cached_sizes = sorted(file.stat().st_size for file in cache_directory.rglob("*") if file.is_file())
            if cached_sizes != sorted(info["size"] for info in file_infos.values()):
                remove_path(cache_directory)
                with atomic_write(cache_directory) as temporary_path:
                    temporary_path.mkdir()
                    path.fs.get(path.path, str(temporary_path / path.name), recursive=True)
    return cache_directory / path.name


def remove_partial_files(directory: StoragePath, names: Container[str] | None = None) -> None:
    """Delete the temporary files that a killed `atomic_write` left in `directory`; with `names`, only for those."""
    for temporary_path in list(directory.glob(f".*.{'[0-9a-f]' * 8}.partial")):
        if names is None or temporary_path.name[1:].rsplit(".", 2)[0] in names:
            remove_path(temporary_path)


def write_text(path: StoragePath, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: StoragePath, value: object, indent: int | None = 2) -> None:
    """Atomically write `value` to `path` as JSON. Raises ValueError if it contains NaN or infinity."""
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def write_json_once(path: StoragePath, value: object) -> Any:
    """Write `value` to `path` as JSON unless the file exists, and return the stored value. The first writer wins."""
    content = json.dumps(value).encode()
    with wrap_errors(path, OSError), suppress(FileExistsError):
        if not isinstance(path, Path):
            path.fs.pipe_file(path.path, content, mode="create")
        else:
            with FileLock(path.with_name(".once.lock")):
                if not path.exists():
                    write_json(path, value)
    return read_json(path)


def read_json(path: StoragePath) -> Any:
    """Return the JSON value in `path`. Raises VlarmorError if the file is unreadable or invalid."""
    with wrap_errors(path, OSError, ValueError, RecursionError):
        return json.loads(path.read_bytes())


def read_versioned_json(path: StoragePath, max_version: int) -> dict[str, Any]:
    """Return the JSON object in `path`. Raises VlarmorError if `format_version` is missing or above `max_version`."""
    document = read_json(path)
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise VlarmorError(f"{path}: has no integer format_version, so it was not written by vlarmor")
    if version > max_version:
        raise VlarmorError(
            f"{path}: format version {version} is newer than this release supports ({max_version}); upgrade vlarmor"
        )
    return document


def hash_file(path: StoragePath) -> str:
    """Return the SHA-256 hex digest of the content of `path`."""
    with path.open("rb") as file:
        # UPath declares a BinaryIO, which omits the `readinto` that its files have.
        return hashlib.file_digest(file, "sha256").hexdigest()  # pyright: ignore[reportArgumentType, reportCallIssue]


def hash_json(*values: object) -> str:
    """Return the SHA-256 hex digest of `values`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def get_cache_path(*parts: str) -> Path:
    """Return the path `parts` under $VLARMOR_CACHE or the user's cache directory, for data that can be recreated."""
    return Path(os.environ.get("VLARMOR_CACHE") or user_cache_path("vlarmor"), *parts)


def format_truncated_list(lines: list[str], max_lines: int = 20) -> str:
    """Format up to `max_lines` of `lines` as an indented list for a message.

    A longer list is written in full to a cache file, whose path ends the returned text.
    """
    if len(lines) > max_lines:
        path = get_cache_path("lists", f"{hash_json(lines)[:16]}.txt")
        location = f"is in {path}"
        try:
            write_text(path, escape_control_characters("\n".join(lines)) + "\n")
        except (OSError, VlarmorError) as error:
            location = f"could not be written: {error}"
        lines = [*lines[:max_lines], f"and {len(lines) - max_lines} more; the full list {location}"]
    return "".join(f"\n  {line}" for line in lines)
