"""Argument parsing, timing, temporary caches, placeholder data and Markdown tables."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from vlarmor.data.pairs import EmbeddedImage, Pairs
from vlarmor.models import RetrievalModel
from vlarmor.runtime.devices import get_compute_dtype, get_default_device

T = TypeVar("T")
DEVICE = get_default_device()
CPU = torch.device("cpu")
COMPUTE_DTYPE = get_compute_dtype("auto", DEVICE)
SHARD_SIZE = 256


class CommandParser:
    """A command line whose subcommands are functions that take their arguments by keyword."""

    def __init__(self, description: str | None) -> None:
        self._parser = argparse.ArgumentParser(description=description)
        self._subparsers = self._parser.add_subparsers(required=True)

    def add_command(self, name: str, function: Callable[..., None], *positionals: str) -> argparse.ArgumentParser:
        """Add the subcommand `name` with string `positionals`, and return its parser. The help is the docstring."""
        description = function.__doc__ or ""
        parser = self._subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
        parser.set_defaults(function=function)
        for positional in positionals:
            parser.add_argument(positional)
        return parser

    def run(self) -> None:
        """Parse `sys.argv` and call the subcommand. Its `overrides`, if it takes any, may follow its options."""
        namespace, remaining = self._parser.parse_known_args()
        arguments: dict[str, Any] = vars(namespace)
        if remaining:
            if "overrides" not in arguments or any(argument.startswith("-") for argument in remaining):
                self._parser.error(f"unrecognized arguments: {' '.join(remaining)}")
            arguments["overrides"] = [*arguments["overrides"], *remaining]
        arguments.pop("function")(**arguments)


def time_call(function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    """Return the wall-clock seconds of `function(*arguments)`, with any queued GPU work, and its result."""
    start = perf_counter()
    result = function(*arguments)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return perf_counter() - start, result


def warm_up(model: RetrievalModel) -> RetrievalModel:
    """Run one pass per dtype, so that no timing includes kernel initialization, and return `model`."""
    pixels = torch.rand(1, 3, *model.preprocess.size, device=DEVICE, requires_grad=True)
    for variant in {model, model.to_frozen(COMPUTE_DTYPE)}:
        (variant.encode_images(pixels).embedding * variant.encode_texts(["a dog"]).embedding).sum().backward()
    return model


def make_placeholder_pairs(image_count: int) -> Pairs:
    """Return `image_count` empty images with five distinct captions each, for a pool of synthetic embeddings."""
    items = ((f"{i}", EmbeddedImage(b""), [f"{i} {j}" for j in range(5)]) for i in range(image_count))
    return Pairs.from_items("placeholders", items)


@contextmanager
def use_empty_cache() -> Iterator[Path]:
    """Yield a temporary directory that also holds `VLARMOR_CACHE`, so that no cached result hides a cost."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, VLARMOR_CACHE=f"{directory}/cache"):
        yield Path(directory)


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*columns: str) -> None:
    """Print the header and separator rows of a Markdown table."""
    print_row(*columns)
    print_row(*("---" for _ in columns))
