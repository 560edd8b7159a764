"""Images in one subdirectory per class, as torchvision's ImageFolder reads them."""

from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from ..pairs import ImageSource, SkippedRecord
from .directories import get_directory_split
from .records import Record, Records


def has_split_level(names: Sequence[str]) -> bool:
    """Return whether the top-level directories of `names` are splits. Otherwise they are classes, even `train`."""
    paths = [parts for name in names if len(parts := PurePosixPath(name).parts) > 1]
    return any(len(parts) > 2 for parts in paths) and all(get_directory_split(f"{parts[0]}/") for parts in paths)


def read_classes(files: Iterable[tuple[str, ImageSource]], class_depth: int) -> Records:
    """Yield a record per (name, source) of `files`, whose caption is the name's directory at index `class_depth`."""
    for name, image in files:
        if directories := PurePosixPath(name).parts[class_depth:-1]:
            yield Record(str(image), name, image, [directories[0].replace("_", " ")])
        else:
            yield SkippedRecord(str(image), "is not in the directory of a class")
