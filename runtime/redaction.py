"""Removal of local paths and control characters from text that is displayed or shared."""

import re
from pathlib import PureWindowsPath
from typing import Any

_ABSOLUTE_PREFIX = r"/|~|[A-Za-z]:[\\/]|\\\\|file://"
_LOCAL_PATH = re.compile(rf"{_ABSOLUTE_PREFIX}|(.*[\\/])?\.\.[\\/]")
_SPEC_PREFIX = re.compile(rf"open_clip:[\w-]+/([\w-]+@)?(?={_ABSOLUTE_PREFIX}|\.\.)|([a-z_-]{{2,}}:(?!//))*")
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def redact_path(path: str) -> str:
    """Reduce `path` to its last component if it is absolute, or leaves the working directory."""
    return PureWindowsPath(path).name if _LOCAL_PATH.match(path) else path  # This class splits on both separators.


def redact_spec_paths(spec: str) -> str:
    """Apply `redact_path` to each path in a model spec: `python:/a/b.py:build@/c/d` gives `python:b.py:build@d`."""
    if spec.startswith("ensemble:"):
        return "ensemble:" + "+".join(map(redact_spec_paths, spec.removeprefix("ensemble:").split("+")))
    start = prefix.end() if (prefix := _SPEC_PREFIX.match(spec)) else 0
    return spec[:start] + "".join(map(redact_path, re.split(r"(:\w+@)", spec[start:], maxsplit=1)))


def redact_settings(settings: Any) -> Any:
    """Apply `redact_spec_paths` to every string value in the nested dict `settings`."""
    if isinstance(settings, dict):
        return {key: redact_settings(value) for key, value in settings.items()}
    return redact_spec_paths(settings) if isinstance(settings, str) else settings


def escape_control_characters(text: str) -> str:
    """Replace terminal and bidirectional control characters by Python escapes. Tabs and line feeds are kept."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
