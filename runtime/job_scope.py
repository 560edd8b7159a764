"""Values that are computed once per job, such as loaded language models and weight hashes."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("job_results", default=None)


@contextmanager
def open_job_scope() -> Iterator[None]:
    """Keep the results of `call_once_per_job` until this block ends. It also works as a decorator."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def call_once_per_job(function: Callable[..., T], *arguments: Hashable) -> T:
    """Return `function(*arguments)`. Inside `open_job_scope`, a repeated call returns the first result."""
    if (results := _results.get()) is None:
        return function(*arguments)
    if (key := (function, *arguments)) not in results:
        results[key] = function(*arguments)
    return results[key]
