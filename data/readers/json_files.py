"""JSON and JSON Lines annotations: ALBEF's, Karpathy's, COCO's and Hugging Face's."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ...runtime.errors import VlarmorError
from ..images import IMAGE_SUFFIXES
from ..pairs import SkippedRecord
from .columns import Columns, extract_captions, find_image_candidates, select_caption_columns
from .records import Records, SourceFile


def is_json(text: str) -> bool:
    """Return whether `text` starts like a JSON object, or like an array of objects, arrays or strings."""
    return re.match(r'\s*(\{|\[\s*([\[\]{"]|$))', text) is not None


def parse_json_object(text: str) -> dict[str, Any] | None:
    """Parse `text` as a JSON object. Return None if it is invalid or another JSON type."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def read_json_text(text: str, source_file: SourceFile) -> Records:
    """Return the records in `text`, the JSON or JSON Lines content of `source_file`.

    Raises VlarmorError if it is neither, or if its records or their image and caption keys cannot be identified.
    """
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        numbered_lines = enumerate(text.split("\n"), 1)
        lines = [(f"{source_file.path}:{number}", line) for number, line in numbered_lines if line.strip()]
        if text.lstrip().startswith("{") and any(parse_json_object(line) for _, line in lines[:2]):
            return _parse_rows([(location, parse_json_object(line)) for location, line in lines], source_file)
        raise VlarmorError(f"{source_file.path}: not valid JSON: {error}") from error
    if isinstance(document, dict):
        if isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list):
            return _parse_coco(document["images"], document["annotations"], source_file)
        document = _extract_rows(document, source_file)
    rows = [(f"{source_file.path}: record {number}", row) for number, row in enumerate(document, 1)]
    return _parse_rows(rows, source_file)


def _extract_rows(document: dict[str, Any], source_file: SourceFile) -> list[Any]:
    """Return the rows of the top-level object `document`: a single row, a mapping by image name, or a nested list."""
    image_keys = find_image_candidates(list(document), source_file.settings)
    has_image_name = any(isinstance(document[key], str) for key in image_keys)
    if has_image_name and not document.keys() & {"images", "annotations", "data"}:
        return [document]
    if any(key.lower().endswith(IMAGE_SUFFIXES) for key in document):
        return [
            {**value, "image": key} if isinstance(value, dict) else {"image": key, "caption": value}
            for key, value in document.items()
        ]
    list_keys = [key for key, value in document.items() if isinstance(value, list) and _collect_keys(value)]
    if len(list_keys) != 1:
        keys = ", ".join(repr(key) for key in (list_keys or list(document))[:10])
        raise VlarmorError(
            f"{source_file.path}: expected one list of records with an image and a caption; found keys: {keys}"
        )
    return document[list_keys[0]]


def _collect_keys(rows: Iterable[object]) -> list[str]:
    return list({key: None for row in rows if isinstance(row, dict) for key in row})


def _parse_rows(rows: Sequence[tuple[str, object]], source_file: SourceFile) -> Records:
    if not (keys := _collect_keys(row for _, row in rows)):
        raise VlarmorError(f"{source_file.path}: contains no records with an image and a caption")
    columns = Columns.infer(keys, source_file.settings, source_file.path)
    return (columns.parse_row(row, location, source_file) for location, row in rows)


def _parse_coco(images: list[Any], annotations: list[Any], source_file: SourceFile) -> Records:
    if not _collect_keys(annotations):
        raise VlarmorError(f"{source_file.path}: its annotations are empty")
    keys = select_caption_columns(_collect_keys(annotations), source_file.settings, f"{source_file.path}: annotations")
    image_ids = {str(image.get("id")) for image in images if isinstance(image, dict)}
    captions = defaultdict(list)
    for number, annotation in enumerate(annotations, 1):
        if isinstance(annotation, dict) and (image_id := str(annotation.get("image_id"))) in image_ids:
            captions[image_id] += extract_captions(annotation, keys)
        else:
            yield SkippedRecord(f"{source_file.path}: annotation {number}", "its image_id is not among the images")
    columns = Columns(source_file.settings.image_column or "file_name", ["captions"], "split")
    for number, image in enumerate(images, 1):
        row = {**image, "captions": captions.pop(str(image.get("id")), [])} if isinstance(image, dict) else None
        yield columns.parse_row(row, f"{source_file.path}: image {number}", source_file)
