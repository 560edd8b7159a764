"""Locking of output directories, and checks that each is written with only one configuration."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from .distributed import run_on_main_process
from .errors import VlarmorError, wrap_errors
from .files import read_versioned_json, remove_partial_files, write_json, write_json_once
from .locks import LockHeldError, acquire_lock
from .redaction import redact_settings
from .storage import STAGE_FILE, StoragePath, make_directory


class ConfigMismatchError(VlarmorError):
    """An output directory was written with a different configuration."""


def check_config_unchanged(
    directory: StoragePath,
    stored: Mapping[str, Any],
    expected: Mapping[str, Any],
    key_labels: Mapping[str, str] | None = None,
) -> None:
    """Raise ConfigMismatchError listing the keys on which `stored`, from `directory`, differs from `expected`.

    Local paths are redacted from both before the comparison. `key_labels` renames top-level keys in the message.
    """
    labels = key_labels or {}
    stored, expected = (
        {labels.get(key) or key: value for key, value in redact_settings(config).items()}
        for config in (stored, expected)
    )
    if differences := list(_iter_differences(stored, expected, "")):
        raise ConfigMismatchError(
            f"{directory} was written with another configuration: {'; '.join(differences)}. "
            "Choose another output directory, or delete this one."
        )


def check_input_digests(directory: StoragePath, stored: Mapping[str, str], expected: Mapping[str, str]) -> None:
    """Raise ConfigMismatchError if an input in both `stored` and `expected` has different digests."""
    names = stored.keys() & expected.keys()
    check_config_unchanged(directory, *({name: digests[name] for name in names} for digests in (stored, expected)))


def _iter_differences(stored: Any, expected: Any, key_path: str) -> Iterator[str]:
    if isinstance(stored, Mapping) and isinstance(expected, Mapping):
        for key in sorted(stored.keys() | expected.keys()):
            yield from _iter_differences(stored.get(key), expected.get(key), f"{key_path}.{key}" if key_path else key)
    elif stored != expected:
        yield f"{key_path} was {_format_value(stored, key_path)} and is now {_format_value(expected, key_path)}"


def _format_value(value: Any, key_path: str) -> str:
    if key_path.endswith("eps") and isinstance(value, float):
        return f"{255 * value:.4g}/255"
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{52}", r"\1", repr(value))


def matches_stored_config(directory: StoragePath, identity: Mapping[str, Any]) -> bool:
    """Return whether `directory` has a stage file that records `identity`."""
    path = directory / STAGE_FILE
    return path.exists() and redact_settings(read_versioned_json(path, 1)["identity"]) == redact_settings(identity)


@contextmanager
def lock_output_directory(
    directory: StoragePath,
    identity: Mapping[str, Any],
    part: int | None = None,
    input_digests: Mapping[str, str] | None = None,
    key_labels: Mapping[str, str] | None = None,
) -> Iterator[None]:
    """Lock `directory`, which must be empty or written by a stage with the same `identity` (plain JSON values).

    Jobs with different `part` numbers share the directory. `input_digests` cover inputs that `identity` names but does
    not hash, such as a tokenizer or source code. Every rank must call this. Raises VlarmorError if the directory is
    locked or contains unrelated files, and ConfigMismatchError, worded with `key_labels`, if `identity` changed.
    """
    stage_path, input_digests = directory / STAGE_FILE, input_digests or {}
    stage = {"format_version": 1, "identity": redact_settings(identity), "shared": part is not None}
    stage["input_digests"] = input_digests

    def lock_and_validate() -> None:
        with wrap_errors(directory, OSError):
            make_directory(directory)
            has_outputs = directory.exists() and any(not entry.name.startswith(".") for entry in directory.iterdir())
            if has_outputs and not stage_path.exists():
                raise VlarmorError(f"{directory} already holds other files; choose a new or empty directory")
            try:
                exit_stack.enter_context(acquire_lock(directory / f".lock{part or ''}"))
            except LockHeldError:
                raise VlarmorError(f"{directory} is in use by another run") from None
            write_json_once(stage_path, stage)
            stored = read_versioned_json(stage_path, 1)
            if has_outputs or part is not None or stored.get("shared"):
                check_config_unchanged(directory, stored["identity"], identity, key_labels)
                check_input_digests(directory, stored.get("input_digests", {}), input_digests)
            else:
                write_json(stage_path, stage)
            if part is None:
                remove_partial_files(directory)

    with ExitStack() as exit_stack:
        run_on_main_process(lock_and_validate)
        yield
