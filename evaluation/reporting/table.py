"""A table of strings that is rendered to the terminal, Markdown and HTML, and the formatters for its cells."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..results import Estimate, MetricRow


@dataclass(frozen=True)
class TextTable:
    """A table of formatted cells. `description` appears only in HTML."""

    title: str
    header: list[str]
    rows: list[list[str]]
    description: str = ""
    label_column_count: int = 1
    """The number of leading columns that contain text. The others are numeric."""


def format_estimate(estimate: Estimate | None, format_spec: str = ".1f", with_interval: bool = False) -> str:
    """Format `estimate` with `format_spec` as "value", or as "value (low to high)". None gives "undefined"."""
    if estimate is None:
        return "undefined"
    value = f"{estimate.value:{format_spec}}"
    return f"{value} ({estimate.low:{format_spec}} to {estimate.high:{format_spec}})" if with_interval else value


def format_difference(estimate: Estimate | None) -> str:
    """Format `estimate` with explicit signs and its interval."""
    return format_estimate(estimate, "+.1f", with_interval=True)


def format_metric(row: MetricRow, field: str, with_interval: bool = True) -> str:
    """Format the metric `field` of `row` like `format_estimate`."""
    value, low, high = (getattr(row, field + suffix) for suffix in ("", "_low", "_high"))
    estimate = None if value is None else Estimate(value=value, low=low, high=high)
    return format_estimate(estimate, with_interval=with_interval)


def join_directions(cells: Iterable[str]) -> str:
    """Join the image-to-text and the text-to-image value in `cells` with a slash."""
    return " / ".join(cells)
