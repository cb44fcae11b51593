"""CSV input and output that tolerates editing in a spreadsheet."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from recontrast.errors import RecontrastError, summarize_error

_MAX_TABLE_BYTES = 2**28

_MAX_TITLE_ROWS = 50
# Spreadsheets evaluate text with these prefixes as a formula. A leading apostrophe escapes it.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")


class CsvRow(NamedTuple):
    """A row's line number, and its cells by normalised column name."""

    line: int
    cells: dict[str, str]


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and `rows` to `path` as UTF-8 CSV."""
    path.write_bytes(format_csv(header, rows).encode(errors="backslashreplace"))


def format_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Format `header` and `rows` as CSV with formulas escaped. Non-ASCII output gets a BOM, for Excel."""
    stream = io.StringIO()
    for row in itertools.chain([header], rows):
        csv.writer(stream).writerow(
            f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell for cell in row
        )
    text = stream.getvalue()
    return text if text.isascii() else f"\ufeff{text}"


def read_table(
    path: Path, required: Collection[str], description: str, aliases: Mapping[str, str] = {}
) -> Iterator[CsvRow]:
    """Yield the non-empty rows after the header.

    Args:
        path: A UTF-8 file delimited by commas, semicolons or tabs.
        required: The normalised column names that identify the header, which may follow title rows.
        description: The expected type of table, for error messages.
        aliases: Maps alternative column names to required ones; applied if the required column is absent.
    """
    try:
        if path.stat().st_size > _MAX_TABLE_BYTES:
            raise RecontrastError(
                f"{path}: the file is too large; expected {description} of at most {_MAX_TABLE_BYTES // 2**20} MB"
            )
        with path.open(encoding="utf-8-sig", newline="") as stream:
            for delimiter in ",;\t":
                stream.seek(0)
                reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=delimiter != "\t")
                headers = (_parse_header(row, aliases) for row in itertools.islice(reader, _MAX_TITLE_ROWS))
                if header := next((names for names in headers if len(names) > 1 and set(required) <= set(names)), None):
                    yield from _parse_rows(path, header, ((reader.line_num, row) for row in reader))
                    return
    except UnicodeDecodeError as error:
        raise RecontrastError(f"{path}: not UTF-8 text; save {description} as 'CSV UTF-8'") from error
    except (OSError, csv.Error) as error:
        raise RecontrastError(f"{path}: {summarize_error(error)}") from error
    raise RecontrastError(f"{path}: not {description}; expected a header with the columns {', '.join(required)}")


def _normalize_column_name(text: str) -> str:
    """Convert `text` to lower case and remove whitespace and punctuation."""
    return re.sub(r"[\W_]", "", text).lower()


def _parse_header(row: list[str], aliases: Mapping[str, str]) -> list[str]:
    names = [_normalize_column_name(cell) for cell in row]
    for index, name in enumerate(names):
        if name in aliases and aliases[name] not in names:
            names[index] = aliases[name]
    return names


def _parse_rows(path: Path, header: list[str], lines: Iterable[tuple[int, list[str]]]) -> Iterator[CsvRow]:
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise RecontrastError(f"{path}: two columns named {duplicates[0]}; remove one")
    for line, row in lines:
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise RecontrastError(
                f"{path}, line {line}: more cells than the header (expected {len(header)}, got {len(cells)}); "
                "quote text that contains the delimiter"
            )
        if any(cells) and (
            _normalize_column_name(cells[0]) != header[0] or list(map(_normalize_column_name, cells)) != header
        ):
            cells = [cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell for cell in cells]
            yield CsvRow(line, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")))
