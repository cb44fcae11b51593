"""DICOM indexing, conversion and writing. Everything except `is_dicom` requires the `clinical` extra."""

import os

from recontrast.typing import PathLike

_PREAMBLE_BYTES = 128


def is_dicom(path: PathLike) -> bool:
    """Return whether `path` has the DICM prefix or, for legacy files without one, a DICOM extension."""
    try:
        with open(path, "rb", buffering=0) as stream:
            prefix = stream.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:]
            return prefix == b"DICM" or os.fspath(path).lower().endswith((".dcm", ".ima"))
    except OSError:
        return False
