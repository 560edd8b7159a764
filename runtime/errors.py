"""The exception type for user-facing errors."""

from collections.abc import Iterator
from contextlib import contextmanager


class VlarmorError(Exception):
    """An error that the user can fix. The command line prints its message without a traceback."""


@contextmanager
def wrap_errors(location: object, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise any of `error_types` as a VlarmorError whose message starts with `location`, such as a file path."""
    try:
        yield
    except VlarmorError:
        raise
    except error_types as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise VlarmorError(f"{location}: {reason}") from error
