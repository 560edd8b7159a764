"""Progress reporting, on standard error and from rank 0 only."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .logging import console, get_logger
from .redaction import escape_control_characters

logger = get_logger(__name__)

_LOG_INTERVAL_SECONDS = 15
_MIN_LOGGED_DURATION_SECONDS = 10


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def track_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`, which reports progress toward `total` items under `label`.

    A terminal shows a bar with the remaining time. Otherwise a line is logged at most every 15 seconds.
    """
    start_time = last_log_time = time.monotonic()
    completed = 0
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    progress_bar = Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=3600
    )
    task = progress_bar.add_task(escape_control_characters(label), total=total)

    def advance(count: int) -> None:
        nonlocal completed, last_log_time
        completed += count
        progress_bar.advance(task, count)
        now = time.monotonic()
        if progress_bar.disable and now - last_log_time >= _LOG_INTERVAL_SECONDS and 0 < completed < total:
            last_log_time = now
            remaining_seconds = (now - start_time) * (total - completed) / completed
            logger.info(f"{label}: {completed}/{total}, {_format_duration(remaining_seconds)} left")

    if progress_bar.disable:
        yield advance
    else:
        with progress_bar:
            yield advance
    if (elapsed := time.monotonic() - start_time) >= _MIN_LOGGED_DURATION_SECONDS:
        logger.info(f"{label}: {completed} in {_format_duration(elapsed)}")
