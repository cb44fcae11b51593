"""Scan locations: a file, a channel of a 4D file (`PATH#INDEX`), or a DICOM series (`PATH#KEY`)."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from recontrast.errors import RecontrastError
from recontrast.io.dicom import is_dicom
from recontrast.io.dicom.index import DicomSeries, index_series
from recontrast.typing import PathLike
from recontrast.utils.hashing import compute_digest

IMAGE_EXTENSION_PATTERN = re.compile(r"\.(nii|nii\.gz|hdr|mgz|mgh|nrrd|nhdr|mha|mhd)$", re.IGNORECASE)

_SYSTEM_DIRECTORIES = ("__MACOSX", "lost+found", "System Volume Information")
_MAX_LOCALIZER_SLICES = 3


@dataclass(frozen=True)
class VolumeChannel:
    """The volume at zero-based index `key` of the 4D file at `path`."""

    path: Path
    key: int

    def __str__(self) -> str:
        return f"{self.path}#{self.key}"


Location = Path | VolumeChannel | DicomSeries


class Locator:
    """Resolves path strings to locations, and caches the DICOM index of each directory."""

    def __init__(self) -> None:
        self._series_cache: dict[Path, list[DicomSeries]] = {}

    def __call__(self, text: PathLike) -> Location:
        """Resolve `text`, a path with an optional `#INDEX` or `#KEY` suffix, to a location."""
        path = Path(text).expanduser()
        key = ""
        if "#" in path.name and not os.path.exists(path):
            name, _, key = path.name.rpartition("#")
            if not os.path.exists(path.parent / name):
                return path
            path = path.parent / name
        if os.path.isdir(path) or is_dicom(path):
            return self._find_series(path, key)
        return VolumeChannel(path, int(key)) if key.isdecimal() else Path(text).expanduser()

    def _find_series(self, root: Path, key: str) -> DicomSeries:
        if root not in self._series_cache:
            files = [path for path in (walk_files(root) if root.is_dir() else [str(root)]) if is_dicom(path)]
            self._series_cache[root] = index_series(files, root) if files else []
        matches = [series for series in self._series_cache[root] if key in ("", series.key)]
        if len(matches) > 1:  # ignore localisers and screenshots
            matches = [series for series in matches if series.slice_count > _MAX_LOCALIZER_SLICES] or matches
        if len(matches) > 1:
            common_path = matches[0].path.anchor and os.path.commonpath([series.path for series in matches])
            raise RecontrastError(
                f"{common_path or 'the directory'}: expected 1 DICOM series, got {len(matches)}; "
                "list them with `recontrast scan`"
            )
        if not matches:
            cause = f"series {key} not found" if key else "no DICOM image found"
            raise RecontrastError(f"{root}: {cause}; expected a NIfTI file or the directory of one DICOM series")
        return matches[0]


def format_relative_location(location: Location, base: Path) -> str:
    """Format `location` relative to the directory `base`, in the syntax that `Locator` parses."""
    path = location if isinstance(location, Path) else location.path
    try:
        text = Path(os.path.relpath(path.parent.resolve() / path.name, base.resolve())).as_posix()
    except ValueError:  # on another drive
        text = path.absolute().as_posix()
    if isinstance(location, Path):
        return text
    return f"{text}{'/' if isinstance(location, DicomSeries) else ''}#{location.key}"


def compute_file_fingerprint(location: Location) -> str:
    """Hash the sizes and modification times of the files at `location`. Paths are excluded."""
    path = location.path if isinstance(location, VolumeChannel) else location
    files = (
        path.files
        if isinstance(path, DicomSeries)
        else (path, *(path.with_suffix(suffix) for suffix in (".img", ".raw", ".zraw")))
    )
    file_stats = sorted((stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, filter(os.path.exists, files)))
    return compute_digest([getattr(location, "key", ""), *file_stats])


def walk_files(root: Path) -> Iterator[str]:
    """Yield the non-hidden files under `root` in sorted order, following symbolic links except cycles."""
    if not root.is_dir():
        raise RecontrastError(f"{root}: no such directory")

    def raise_walk_error(error: OSError) -> None:
        raise RecontrastError(f"{root}: a subdirectory cannot be read ({error.strerror}); change its permissions")

    for directory_name, subdirectories, file_names in os.walk(root, onerror=raise_walk_error, followlinks=True):
        directory = Path(directory_name)
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith((".", "$")) and name not in _SYSTEM_DIRECTORIES
        )
        if links := [name for name in subdirectories if (directory / name).is_symlink()]:
            ancestors = {path.resolve() for path in (directory, *directory.absolute().parents)}
            subdirectories[:] = [
                name for name in subdirectories if name not in links or (directory / name).resolve() not in ancestors
            ]
        yield from (os.path.join(directory_name, name) for name in sorted(file_names) if not name.startswith("."))


def is_volume_file(path: str) -> bool:
    """Return whether `path` has a supported extension. The data file of a header/data pair does not."""
    return bool(IMAGE_EXTENSION_PATTERN.search(path))
