"""Atomic writes of files and directories. No function here replaces or deletes a file under `protect_inputs`."""

import contextlib
import filecmp
import glob
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from recontrast.errors import RecontrastError, summarize_error
from recontrast.io.inputs import require_unprotected

Writer = Callable[[Path], object]

_TOKEN_BYTES = 4


def require_absent(paths: Iterable[Path]) -> None:
    """Raise `RecontrastError` if any of `paths` exists."""
    for path in paths:
        if path.exists():
            require_unprotected([path])  # --overwrite would not help
            raise RecontrastError(f"{path} already exists; use another output path, or pass --overwrite")


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files of interrupted writes to `path`. No other process may be writing it."""
    for temporary_path in path.parent.glob(f".{'[0-9a-f]' * 2 * _TOKEN_BYTES}.{glob.escape(path.name)}"):
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    """Delete the file or directory at `path`, if it exists."""
    require_unprotected([path])
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_atomically(writers: Mapping[Path, Writer], *, overwrite: bool, allow_identical: bool = False) -> None:
    """Call each of `writers` on a temporary path next to its destination, then rename all of them.

    If a writer fails, no destination is created or modified. With `allow_identical`, an existing file with the same
    content does not require `overwrite`.
    """
    require_unprotected(writers)
    temporary_paths = {path: path.with_name(f".{secrets.token_hex(_TOKEN_BYTES)}.{path.name}") for path in writers}
    try:
        for path, writer in writers.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            writer(temporary_paths[path])
            for file in temporary_paths[path].iterdir() if temporary_paths[path].is_dir() else [temporary_paths[path]]:
                with file.open("rb+") as stream:
                    os.fsync(stream)  # otherwise a power failure after the rename could leave an empty file
        if not overwrite:
            require_absent(
                path
                for path in writers
                if not (allow_identical and path.is_file() and filecmp.cmp(path, temporary_paths[path], shallow=False))
            )
        for path, temporary_path in temporary_paths.items():
            if temporary_path.is_dir():
                remove_path(path)
            temporary_path.replace(path)
    except OSError as error:
        is_parent_file = isinstance(error, FileExistsError)
        cause = "the parent directory's name is taken by a file" if is_parent_file else summarize_error(error)
        raise RecontrastError(f"{path} cannot be written: {cause}") from error
    finally:
        for temporary_path in temporary_paths.values():
            with contextlib.suppress(OSError):
                remove_path(temporary_path)


def write_text(path: Path, text: str, *, overwrite: bool) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_atomically(
        {path: lambda temporary_path: temporary_path.write_bytes(text.encode(errors="backslashreplace"))},
        overwrite=overwrite,
    )


@contextlib.contextmanager
def stage_directory(directory: Path, replacing: Collection[str], *, overwrite: bool) -> Iterator[Path]:
    """Yield a staging directory. On success, move its entries named in `replacing` into `directory`."""
    staging_directory = directory / f".{secrets.token_hex(_TOKEN_BYTES)}.draft"
    destinations = [directory / name for name in replacing]
    require_unprotected(path for path in destinations if not path.is_dir())
    try:
        staging_directory.mkdir(parents=True)
        yield staging_directory
        require_absent([] if overwrite else destinations)  # another run may have finished concurrently
        staged_files = (path for path in staging_directory.rglob("*") if path.is_file())
        require_unprotected(directory / path.relative_to(staging_directory) for path in staged_files)
        for name in replacing:
            if (directory / name).is_dir() and (staging_directory / name).is_dir():  # merge, to keep user files
                for path in (staging_directory / name).iterdir():
                    path.replace(directory / name / path.name)
            elif (staging_directory / name).exists():
                (staging_directory / name).replace(directory / name)
            else:
                (directory / name).unlink(missing_ok=True)
    except OSError as error:
        raise RecontrastError(f"{directory} cannot be written: {summarize_error(error)}") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
