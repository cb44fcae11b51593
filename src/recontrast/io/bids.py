"""BIDS derivative file names and dataset metadata."""

import hashlib
import json
import re
import unicodedata
from importlib.metadata import version
from pathlib import Path
from typing import Any

from recontrast.contrast import Contrast
from recontrast.errors import RecontrastError, summarize_error
from recontrast.io.atomic import write_text

LABEL_PATTERN = "[A-Za-z0-9+]+"
"""The value of a BIDS entity."""
SYNTHETIC_ENTITY = "desc-synth"
STATE_DIRECTORY = ".recontrast"
"""The subdirectory of an output directory that holds the state for resuming a run."""

_SUFFIXES = {
    Contrast.T1: f"{SYNTHETIC_ENTITY}_T1w",
    Contrast.T1C: f"ce-gad_{SYNTHETIC_ENTITY}_T1w",
    Contrast.T2: f"{SYNTHETIC_ENTITY}_T2w",
    Contrast.FLAIR: f"{SYNTHETIC_ENTITY}_FLAIR",
}


def make_output_stem(subject: str, contrast: Contrast, session: str | None = None) -> str:
    """Return the file stem for `subject` and `contrast`, such as `sub-007_desc-synth_T2w`."""
    return f"{make_bids_prefix(subject, session)}_{_SUFFIXES[contrast]}"


def make_uncertainty_filename(subject: str, contrast: Contrast, session: str | None = None) -> str:
    """Return the file name of an uncertainty map, such as `sub-007_desc-synthError_T2w.nii.gz`."""
    suffix = _SUFFIXES[contrast].replace(SYNTHETIC_ENTITY, f"{SYNTHETIC_ENTITY}Error")
    return f"{make_bids_prefix(subject, session)}_{suffix}.nii.gz"


def get_bids_directory(subject: str, session: str | None = None) -> Path:
    """Return the `anat` directory of `subject`, relative to the dataset root."""
    return Path(*make_bids_prefix(subject, session).split("_"), "anat")


def make_bids_prefix(subject: str, session: str | None = None) -> str:
    """Convert `subject` and `session` to a unique BIDS prefix, such as `sub-007` or `sub-04_ses-1`.

    Without `session`, a `subject` that is already such a prefix is returned unchanged.
    """
    if session:
        return f"{_make_entity('sub', subject)}_{_make_entity('ses', session)}"
    is_prefix = re.fullmatch(f"sub-{LABEL_PATTERN}_ses-{LABEL_PATTERN}", subject)
    return subject if is_prefix else _make_entity("sub", subject)


def _make_entity(key: str, text: str) -> str:
    """Return the entity `key-LABEL` for `text`, which may already have that form."""
    if re.fullmatch(f"{key}-{LABEL_PATTERN}", text):
        return text
    decomposed = unicodedata.normalize("NFD", text)
    label = re.sub(r"[^A-Za-z0-9]", "", decomposed)[:64]
    if label != text or not label:  # the hash distinguishes `a_1` from `a-1`
        label += "x" + hashlib.sha256(decomposed.encode(errors="surrogateescape")).hexdigest()[:6]
    return f"{key}-{label}"


_DERIVATIVE_README = """Synthetic MRI contrasts, made by recontrast from each subject's acquired scans.

They were computed and not acquired, and are for research, not diagnosis. They can lack a lesion that is there.
Each one's sidecar says what it was made from, by which model, and under which terms.
"""


def write_dataset_description(directory: Path) -> None:
    """Write the BIDS derivative metadata to `directory`. Existing files may have user edits and are kept."""
    description_path = directory / "dataset_description.json"
    if description_path.exists() and "recontrast" not in str(read_json(description_path).get("GeneratedBy")):
        raise RecontrastError(
            f"{directory} is another BIDS data set; write the output to {directory / 'derivatives' / 'recontrast'}"
        )
    fields = {
        "Name": "Synthetic MRI contrasts",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "recontrast", "Version": version("recontrast")}],
    }
    for name, text in (
        (description_path.name, json.dumps(fields, indent=2) + "\n"),
        ("README", _DERIVATIVE_README),
        (".bidsignore", "*.html\n"),
    ):
        if not (directory / name).exists():
            write_text(directory / name, text, overwrite=True)


_MAX_JSON_BYTES = 2**26


def read_json(path: Path) -> dict[str, Any]:
    """Parse the JSON object at `path`. Return an empty dictionary for any other JSON value."""
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise RecontrastError(
                f"{path}: the file is too large; expected JSON metadata of at most {_MAX_JSON_BYTES // 2**20} MB"
            )
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise RecontrastError(f"{path}: {summarize_error(error)}") from error
    except (ValueError, RecursionError) as error:
        raise RecontrastError(f"{path}: not valid JSON ({summarize_error(error)}); correct the file") from error
    return fields if isinstance(fields, dict) else {}
