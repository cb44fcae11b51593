"""The files of an input: their content digest, and their protection against replacement and deletion."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from recontrast.errors import RecontrastError, UsageError, summarize_error
from recontrast.io.dicom.index import DicomSeries
from recontrast.io.location import Location, VolumeChannel
from recontrast.typing import PathLike
from recontrast.volume import Volume

InputSource = Volume | Location | PathLike | None

_MAX_TEXT_HEADER_BYTES = 2**20
_DATA_FILE_PATTERN = re.compile(
    rb"^(?:data ?file:|ElementDataFile\s*=)\s*(.*)", re.IGNORECASE | re.MULTILINE | re.DOTALL
)

# One set of file identities per open `protect_inputs` context. It is global so that worker threads see it.
_protected_sets: dict[object, set[object]] = {}


@contextmanager
def protect_inputs(*sources: InputSource) -> Iterator[None]:
    """Make every function of `io.atomic` raise `UsageError` rather than replace or delete a file of `sources`.

    Files are compared by device and inode, so links and other spellings of a path match. None and directories are
    ignored. The protection applies to all threads until the context exits, regardless of `overwrite`.
    """
    token = object()
    files = (path for source in sources for path in list_source_files(source))
    _protected_sets[token] = {identity for path in files if (identity := _get_file_identity(path))}
    try:
        yield
    finally:
        del _protected_sets[token]


def is_protected(path: Path) -> bool:
    """Return whether `path` is a file under `protect_inputs`, or a directory that contains one."""
    identities = {_get_file_identity(file) for file in (path.rglob("*") if os.path.isdir(path) else [path])}
    return any(not identities.isdisjoint(protected) for protected in list(_protected_sets.values()))


def require_unprotected(paths: Iterable[Path]) -> None:
    """Raise `UsageError` if `is_protected` is true for any of the output `paths`."""
    for path in paths:
        if is_protected(path):
            raise UsageError(f"{path} is an input, which is never replaced; use another output path")


def list_source_files(source: InputSource) -> list[Path]:
    """Return the files that store `source`, including the data files of a detached header."""
    match source:
        case None:
            return []
        case DicomSeries():
            return [Path(file) for file in source.files]
        case Volume():
            return list_source_files(source.dicom_file or source.name)
        case VolumeChannel():
            return list_source_files(source.path)
    path = Path(os.path.expanduser(source))
    if "#" in path.name and not os.path.exists(path):
        path = path.parent / path.name.rpartition("#")[0]
    return [path, *(file for file in _list_companion_files(path) if os.path.isfile(file))]


def compute_content_digest(location: Location) -> str:
    """Return the SHA-256 of the volume index and the file contents at `location`. Paths and times are excluded."""
    digest = hashlib.sha256(str(location.key if isinstance(location, VolumeChannel | DicomSeries) else "").encode())
    try:
        for path in list_source_files(location):
            with path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    except OSError as error:
        raise RecontrastError(f"{location}: {summarize_error(error)}") from error
    return digest.hexdigest()


def _list_companion_files(path: Path) -> list[Path]:
    """Return the other files that the image format of `path` refers to. They need not exist."""
    if match := re.fullmatch(r"(.*)\.(hdr|img)(\.gz)?", path.name, re.IGNORECASE):
        extension = "img" if match[2].lower() == "hdr" else "hdr"
        extensions = (extension, extension.upper(), "mat")  # SPM stores the affine in a .mat file
        return [path.with_name(f"{match[1]}.{name}{match[3] or ''}") for name in extensions]
    if path.suffix.lower() not in (".nhdr", ".mhd") or not os.access(path, os.R_OK) or not path.is_file():
        return []
    with path.open("rb") as stream:
        field = _DATA_FILE_PATTERN.search(stream.read(_MAX_TEXT_HEADER_BYTES))
    name, *following_lines = os.fsdecode(field[1].strip() if field else b"").splitlines() or [""]
    if name.startswith("LIST"):
        return [path.parent / line.strip() for line in following_lines]
    if pattern := re.match(r"(.*)%\d*d(\S*) ", name):  # a printf pattern, followed by the range of slice numbers
        return sorted(path.parent.glob(f"{pattern[1]}*{pattern[2]}"))
    return [path.parent / name.strip()]


def _get_file_identity(path: Path) -> object:
    """Return a hashable identity of the regular file at `path`, or None if there is none."""
    if not os.path.isfile(path):
        return None
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()  # some network drives have no inodes
