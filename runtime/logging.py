"""Loggers that emit from the main process only, and the console handler that the command line installs."""

import logging
import os

from rich.console import Console

from .redaction import escape_control_characters


def is_main_process() -> bool:
    """Return whether this is rank 0. It does not initialize the process group."""
    return os.environ.get("RANK", "0") == "0"


console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not is_main_process())
"""Shared with the progress bars, so that a log line does not corrupt one."""


def _filter_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), None
    return is_main_process()


def get_logger(name: str) -> logging.Logger:
    """Return the logger `name`. It escapes control characters, and drops records on every rank except 0."""
    logger = logging.getLogger(name)
    logger.addFilter(_filter_record)
    return logger


class _ConsoleHandler(logging.Handler):
    """Unlike `rich.logging.RichHandler`, it does not wrap lines, so paths and commands can be copied."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        console.print(prefix + record.getMessage(), soft_wrap=True)


_HANDLER = _ConsoleHandler()


def install_console_handler() -> None:
    """Print the records of the `vlarmor` logger, from level INFO, to standard error."""
    logger = logging.getLogger("vlarmor")
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.INFO)
    logger.propagate = False
