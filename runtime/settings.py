"""The base class and validation helpers for settings. This module imports no heavy dependency."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from .errors import VlarmorError

T = TypeVar("T")
Precision = Literal["auto", "fp32", "tf32", "bf16"]


def _parse_number(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        numerator, slash, denominator = value.partition("/")
        return float(Decimal(numerator) / Decimal(denominator)) if slash else float(value)
    except (ValueError, ArithmeticError):
        raise ValueError(f"{value!r} is not a number or a fraction such as 2/255") from None


Number = Annotated[float, BeforeValidator(_parse_number)]
"""A float that may be written 2/255 or 1e-5, both of which YAML reads as strings."""


def ensure_list(value: T | Iterable[T]) -> list[T]:
    """Return an iterable `value` as a list, and wrap any other in a list. A string counts as a single item."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [cast(T, value)]


def suggest_close_match(name: str, known: list[str]) -> str:
    """Return a hint for an unknown `name`: its closest match in `known`, or else all of `known`."""
    matches = get_close_matches(name, known, n=1)
    matches = matches or [candidate for candidate in known if len(name) > 3 and name in candidate]
    return f"did you mean {matches[0]!r}?" if matches else f"known: {', '.join(known)}"


def format_validation_error(error: ValidationError) -> str:
    """Format pydantic's `error` as `section.key: reason` entries, separated by semicolons."""
    messages = []
    for details in error.errors():
        location = ".".join(str(part) for part in details["loc"])
        reason = details["msg"].removeprefix("Value error, ")
        if details["type"] == "literal_error" and isinstance(value := details["input"], str):
            known = re.findall(r"'([^']*)'", reason)
            reason = f"unknown value {value!r}; {suggest_close_match(value, known)}" if known else reason
        elif details["type"] == "tuple_type":
            reason = "write a list in brackets, such as [first, second]"
        messages.append(f"{location}: {reason}" if location else reason)
    return "; ".join(messages)


@contextmanager
def wrap_validation_errors(source: object) -> Iterator[None]:
    """Re-raise a pydantic ValidationError as a VlarmorError whose message starts with `source`, such as a file."""
    try:
        yield
    except ValidationError as error:
        raise VlarmorError(f"{source}: {format_validation_error(error)}") from error


class Settings(BaseModel):
    """Immutable, validated settings that reject unknown keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    if nested_keys := [repr(path) for path in cls._iter_nested_keys() if path.endswith(f".{key}")]:
                        hint = f"did you mean {' or '.join(nested_keys)}?"
                    else:
                        hint = suggest_close_match(str(key), list(cls.model_fields))
                    raise ValueError(f"unknown setting {key!r}; {hint}")
        return values

    @classmethod
    def _iter_nested_keys(cls) -> Iterator[str]:
        """Yield `section.key` for each field of each directly nested Settings section."""
        for name, field in cls.model_fields.items():
            for annotation in (field.annotation, *get_args(field.annotation)):
                if isinstance(annotation, type) and issubclass(annotation, Settings):
                    yield from (f"{name}.{key}" for key in annotation.model_fields)

    @classmethod
    def parse(cls, values: object, source: object) -> Self:
        """Validate `values`. Raises VlarmorError naming `source` if they are invalid."""
        with wrap_validation_errors(source):
            return cls.model_validate(values)
