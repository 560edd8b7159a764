"""Images with sidecar caption files of the same stem, in a directory or in a tar shard."""

import posixpath
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..images import IMAGE_SUFFIXES
from ..pairs import ImageSource, SkippedRecord
from ..settings import DataSettings
from .columns import extract_captions, find_caption_candidates, find_split_column, get_split, select_caption_columns
from .json_files import parse_json_object
from .records import Record, Records, decode_text


def read_sidecars(files: Iterable[tuple[str, ImageSource]], settings: DataSettings) -> Records:
    """Yield a record per image among the (name, source) tuples `files`, and a SkippedRecord per unmatched .txt file.

    A tar may contain a name several times: the nth image of that name is paired with the nth caption file.
    """
    name_counts = Counter[str]()
    images, sidecars = [], {}
    for name, file in files:
        name_counts[name] += 1
        stem, suffix = posixpath.splitext(name)
        if suffix.lower() in IMAGE_SUFFIXES:
            images.append((name, name_counts[name], file))
        elif suffix.lower() in (".txt", ".json"):
            sidecars[stem, suffix.lower(), name_counts[name]] = file
    orphans = {key: file for key, file in sidecars.items() if key[1] == ".txt"}
    suffixes = (".json",) if settings.caption_column else (".txt", ".json")
    for name, occurrence, image in images:
        stems = name, posixpath.splitext(name)[0]
        for stem in stems:
            orphans.pop((stem, ".txt", occurrence), None)
        keys = ((stem, suffix, occurrence) for suffix in suffixes for stem in stems)
        key = next(filter(sidecars.__contains__, keys), None)
        json_keys = ((stem, ".json", occurrence) for stem in stems)
        json_file = next((sidecars[json_key] for json_key in json_keys if json_key in sidecars), None)
        fields = (
            parse_json_object(decode_text(json_file.read(), json_file, settings.encoding)) or {} if json_file else {}
        )
        captions = _read_captions(sidecars[key], key[1], fields, settings) if key else []
        location, name = str(sidecars[key] if key else image), name if occurrence == 1 else f"{name}#{occurrence}"
        yield Record(location, name, image, captions, get_split(fields, find_split_column(list(fields))))
    for file in orphans.values():
        yield SkippedRecord(str(file), "no image has this caption file's stem")


def _read_captions(file: ImageSource, suffix: str, fields: dict[str, Any], settings: DataSettings) -> list[object]:
    """Return the captions in the sidecar `file`. `fields` is the sample's parsed JSON, or empty if it has none."""
    keys = find_caption_candidates(list(fields), settings)
    if suffix == ".json":
        return extract_captions(fields, select_caption_columns(list(fields), settings, file)) if keys else []
    text = decode_text(file.read(), file, settings.encoding)
    if any(isinstance(fields[key], str) and fields[key].split() == text.split() for key in keys):
        return [text]  # The JSON declares the entire text as one caption, so a line break does not start another.
    return [line for line in text.split("\n") if line.strip()]
