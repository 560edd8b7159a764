"""Delimited text: CSV, TSV and similar formats, and Flickr's token files."""

import ast
import csv
import json
import re
from collections.abc import Sequence

from ...runtime.errors import VlarmorError
from ..images import IMAGE_SUFFIXES
from ..pairs import SkippedRecord
from .columns import Columns, find_caption_candidates, find_image_candidates
from .records import Records, SourceFile

_DELIMITERS = "\t,;|"
_HEADER_SEARCH_LINES = 50
_MAX_LINES_PER_ROW = 100
"""The limit keeps the parsing time linear for a file with many unclosed quotes."""
_IMAGE_SUFFIX = "(?i:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
_IMAGE_NAME = re.compile(rf"{_IMAGE_SUFFIX}(#\d+)?$")
_TOKEN_LINE = re.compile(r"([^\t]+)#\d+ *(?:\t|$)(.*)")
_STRING_LITERAL = re.compile(r"""(?<![^\[,\s])(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')""")
_HEADERLESS_COLUMNS = Columns("image", ["caption"])


def read_delimited_text(text: str, source_file: SourceFile) -> Records:
    """Return the records in `text`, the content of the delimited file `source_file`.

    Raises VlarmorError if the header, the image column or the caption column cannot be identified.
    """
    lines = text.split("\n")
    header_index, delimiter, header = _find_header(lines, source_file)
    if header is None:
        return _parse_token_lines(lines, source_file)
    if not header:
        return _parse_rows(lines, header_index, delimiter, ["image", "caption"], _HEADERLESS_COLUMNS, source_file)
    columns = Columns.infer(header, source_file.settings, f"{source_file.path}:{header_index + 1}")
    return _parse_rows(lines, header_index + 1, delimiter, header, columns, source_file)


def _find_header(lines: Sequence[str], source_file: SourceFile) -> tuple[int, str, list[str] | None]:
    """Return the header's line index, delimiter and column names.

    The names are an empty list for `image, caption` rows without a header, and None for a token file.
    """
    settings = source_file.settings
    best_candidate = None
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        if "\t" in line and _TOKEN_LINE.match(line):
            return index, "\t", None
        if re.match(r'[\s\[]*\{\s*("|$)', line):
            raise VlarmorError(f"{source_file.path}:{index + 1}: JSON starts here; remove the text above it")
        candidates = [
            (delimiter, _split_header(lines, index, delimiter)) for delimiter in settings.delimiter or _DELIMITERS
        ]
        candidates = [(delimiter, cells) for delimiter, cells in candidates if sum(map(bool, cells)) > 1]
        for delimiter, cells in candidates:
            if find_image_candidates(cells, settings) and find_caption_candidates(cells, settings):
                return index, delimiter, cells
        data_rows = [(delimiter, cells) for delimiter, cells in candidates if any(map(_IMAGE_NAME.search, cells))]
        if data_rows:
            delimiter, cells = data_rows[0]
            if best_candidate is None and len(cells) == 2 and _IMAGE_NAME.search(cells[0]):
                return index, delimiter, []
            break
        if candidates and (
            best_candidate is None or max(len(cells) for _, cells in candidates) >= len(best_candidate[2])
        ):
            best_candidate = index, *max(candidates, key=lambda candidate: len(candidate[1]))
    if best_candidate is None:
        raise VlarmorError(
            f"{source_file.path}: not JSON, Parquet or tar, and no header such as 'image,caption' is in its first "
            f"{_HEADER_SEARCH_LINES} lines; add one, or set delimiter"
        )
    return best_candidate


def _split_header(lines: Sequence[str], index: int, delimiter: str) -> list[str]:
    cells = [cell.strip() for cell in _split_row(lines, index, delimiter)[0]]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_row(lines: Sequence[str], index: int, delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the row that starts at `lines[index]`, and the number of lines that it spans.

    Many caption files are written without quoting, so a quote that is invalid in CSV, or that would enclose
    another image's row, is kept in the caption.
    """
    row_lines = (lines[i] + "\n" for i in range(index, min(index + _MAX_LINES_PER_ROW, len(lines))))
    reader = csv.reader(row_lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter in ",;")
    try:
        cells = next(reader)
    except csv.Error:
        return lines[index].split(delimiter), 1
    if any("\n" in cell and re.search(f"{_IMAGE_SUFFIX} *[\n{re.escape(delimiter)}]", cell) for cell in cells):
        return lines[index].split(delimiter), 1
    return cells, reader.line_num


def _parse_rows(
    lines: Sequence[str], index: int, delimiter: str, header: list[str], columns: Columns, source_file: SourceFile
) -> Records:
    while index < len(lines):
        location, line = f"{source_file.path}:{index + 1}", lines[index]
        cells, line_count = _split_row(lines, index, delimiter)
        index += line_count
        if not any(cell.strip() for cell in cells):
            continue
        if [cell.strip() for cell in cells[: len(header)]] == header:
            yield SkippedRecord(location, "repeats the header")
            continue
        if line_count == 1 and list(columns.captions) == header[-1:]:
            cells = _repair_row(cells, line, delimiter, len(header))
        if columns is _HEADERLESS_COLUMNS:
            # A token file that was exported from a spreadsheet keeps the #NUMBER suffix.
            cells[0] = re.sub(r"#\d+\s*$", "", cells[0])
        row: dict[str, object] = dict(zip(header, cells, strict=False))
        if any(cell.strip() for cell in cells[len(header) :]) or columns.captions[0] not in row:
            yield SkippedRecord(location, f"has {len(cells)} cells where the header has {len(header)}")
            continue
        try:
            row.update({column: _parse_caption_cell(str(row.get(column, ""))) for column in columns.captions})
        except (ValueError, SyntaxError, RecursionError):
            yield SkippedRecord(location, "its list of captions is malformed")
        else:
            yield columns.parse_row(row, location, source_file)


def _repair_row(cells: list[str], line: str, delimiter: str, column_count: int) -> list[str]:
    """Repair `cells`, parsed from `line`, if their number is not `column_count`. The last column is the caption."""
    if any(cell.strip() for cell in cells[column_count:]):
        raw_cells = line.split(delimiter, column_count - 1)
        if not any(cell.lstrip().startswith('"') for cell in raw_cells):
            return raw_cells
    # Kaggle's Flickr30K file has spaces instead of the delimiter between one caption and its number.
    elif 2 < column_count <= len(cells) + 1 and not "".join(cells[column_count - 1 :]).strip():
        match = re.fullmatch(r"\s*(\d+)\s{2,}(\S.*)", cells[column_count - 2])
        return [*cells[: column_count - 2], *match.groups()] if match else cells
    return cells


def _parse_caption_cell(cell: str) -> object:
    """Parse `cell` if it is a list of strings in JSON or Python syntax. Otherwise return it stripped."""
    cell = cell.strip()
    if not re.match(r"""\[\s*(["']|\]$)""", cell):
        return cell
    try:
        return json.loads(cell, strict=False)
    except ValueError:
        # Parse each literal separately: NumPy prints a list without commas, and Python would concatenate its strings.
        if _STRING_LITERAL.sub("", cell).strip("[], \n") or not cell.endswith("]"):
            raise
        return [ast.literal_eval(string) for string in _STRING_LITERAL.findall(cell)]


def _parse_token_lines(lines: Sequence[str], source_file: SourceFile) -> Records:
    for line_number, line in enumerate(lines, 1):
        location = f"{source_file.path}:{line_number}"
        if token := _TOKEN_LINE.match(line):
            yield _HEADERLESS_COLUMNS.parse_row({"image": token[1], "caption": token[2]}, location, source_file)
        elif line.strip():
            yield SkippedRecord(location, "not of the form NAME#NUMBER, a tab, the caption")
