"""Markdown formatting that escapes user-supplied text."""

import json
import re
from collections.abc import Iterable, Sequence

from .redaction import escape_control_characters


def escape_markdown(value: object) -> str:
    """Return `value` as one line with Markdown and HTML syntax escaped. A non-string is serialized as JSON."""
    line = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)).split())
    line = escape_control_characters(line).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|#~$]|^[-+=](?!\d)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return a Markdown table of `header` and `rows`, with every cell escaped."""
    lines = map(escape_markdown, header), ["---"] * len(header), *(map(escape_markdown, row) for row in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
