"""Reports and cards, written without replacing a file that the user created or edited."""

import hashlib
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from .files import atomic_write, hash_file, read_json, write_json
from .logging import get_logger
from .storage import StoragePath

logger = get_logger(__name__)

CHECKSUMS_FILE = ".generated.json"
"""Maps `JOB:FILE` to the SHA-256 digests of the last two contents that the job wrote there."""


def write_generated_files(directory: StoragePath, contents: Mapping[str, bytes], job: str = "") -> dict[str, Path]:
    """Write `contents`, keyed by file name, into `directory`, and return the path that each name was written to.

    An existing file is replaced only if `job` wrote it and it is unmodified. Otherwise it is kept, and the
    content of `NAME.EXT` goes to `NAME.vlarmor-N.EXT`.
    """
    checksums_path = directory / CHECKSUMS_FILE
    checksums: dict[str, list[str]] = read_json(checksums_path) if checksums_path.exists() else {}
    paths = {}
    for name, content in contents.items():
        path, digest = directory / name, hashlib.sha256(content).hexdigest()
        for suffix_number in count(1):
            current_digests = [hash_file(path)] if path.is_file() else []
            is_replaceable = {*current_digests} <= {digest, *checksums.get(f"{job}:{path.name}", ())}
            if is_replaceable and not path.is_dir():
                checksums[f"{job}:{path.name}"] = [*current_digests, digest]
                break
            path = directory / f"{Path(name).stem}.vlarmor-{suffix_number}{Path(name).suffix}"
        if path.name != name:
            logger.warning(
                f"{directory / name} was modified or not written by this job, so it is kept; "
                f"writing {path.name} instead."
            )
        paths[name] = path
    # Written before the files, so that every file has a recorded digest even if the process is killed.
    write_json(checksums_path, checksums)
    for name, path in paths.items():
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(contents[name])
    return paths
