"""`origins.csv`, which records whether each exported scan is acquired or synthetic."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from recontrast.errors import RecontrastError
from recontrast.io.atomic import write_text
from recontrast.io.tables import format_csv, read_table

ORIGINS_FILE_NAME = "origins.csv"

_FORMAT_VERSION = "1"


class OriginRow(NamedTuple):
    """One exported scan. `file` is relative to the table."""

    subject: str
    case: str
    contrast: str
    origin: str
    made_from: str
    model: str
    file: str
    version: str = _FORMAT_VERSION


def read_origins(directory: Path) -> list[OriginRow]:
    """Return the rows of the table in `directory`, or none if there is no valid table of this format version."""
    columns = [name.replace("_", "") for name in OriginRow._fields]
    try:
        rows = list(read_table(directory / ORIGINS_FILE_NAME, columns, "an origins table"))
    except RecontrastError:
        return []
    return [OriginRow(*(cells[name] for name in columns)) for _, cells in rows if cells["version"] == _FORMAT_VERSION]


def write_origins(directory: Path, rows: Iterable[OriginRow]) -> None:
    """Replace the table in `directory` with `rows`."""
    write_text(directory / ORIGINS_FILE_NAME, format_csv(OriginRow._fields, rows), overwrite=True)
