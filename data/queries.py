"""Search queries from a text file."""

from pathlib import Path

from ..runtime.errors import VlarmorError, wrap_errors

_MAX_FILE_BYTES = 50_000_000


def read_queries(path: str) -> list[str]:
    """Return the distinct non-blank lines of the UTF-8 file `path`. Raises VlarmorError if there is none."""
    with wrap_errors(f"attack.spam.queries: {path}", OSError, UnicodeError):
        if Path(path).stat().st_size > _MAX_FILE_BYTES:
            raise VlarmorError(f"{path}: is larger than {_MAX_FILE_BYTES:,} bytes, the limit for a file of queries")
        lines = Path(path).read_text("utf-8-sig").splitlines()
    if not (queries := list(dict.fromkeys(filter(None, map(str.strip, lines))))):
        raise VlarmorError(f"{path}: has no query; write one per line")
    return queries
