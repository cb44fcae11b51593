"""A content-addressed disk cache for brain masks and registrations."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recontrast.io.atomic import write_atomically
from recontrast.io.bids import STATE_DIRECTORY
from recontrast.typing import PathLike
from recontrast.volume import Volume

_VERSION = 1


def resolve_cache_directory(cache: PathLike | None, output_directory: Path) -> Path:
    """Return `cache`, or by default a directory in `output_directory`, because both contain patient data."""
    return output_directory / STATE_DIRECTORY / "cache" if cache is None else Path(cache).expanduser()


def load_or_compute(
    directory: Path | None, prefix: str, volumes: Sequence[Volume], compute: Callable[[], NDArray[Any]]
) -> NDArray[Any]:
    """Return `compute()`, cached in `directory` (if not None) under `prefix` and a content hash of `volumes`."""
    if directory is None:
        return compute()
    digest = hashlib.sha256(f"{_VERSION} {[volume.shape for volume in volumes]}".encode())
    for array in (part for volume in volumes for part in (volume.affine, volume.data)):
        digest.update(np.ascontiguousarray(array).data)
    path = directory / f"{prefix}-{digest.hexdigest()[:20]}.npz"
    try:
        with np.load(path) as archive:
            return archive["result"]
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error):  # missing or damaged
        result = compute()
    write_atomically({path: lambda temporary_path: np.savez_compressed(temporary_path, result=result)}, overwrite=True)
    return result
