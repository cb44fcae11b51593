"""An image with the evidence for its subject and kind, and the parameters in its JSON sidecar."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from recontrast.contrast import Contrast
from recontrast.datasets.filenames import ImageKind
from recontrast.datasets.sequences import SequenceClassification
from recontrast.errors import RecontrastError
from recontrast.io.bids import read_json
from recontrast.io.dicom.index import DicomSeries
from recontrast.io.dicom.parameters import SequenceParameters, parse_contrast_agent, parse_number
from recontrast.io.location import Location


class Precedence(IntEnum):
    """Of a subject's candidates for one image kind, those with the lowest value are preferred."""

    PRIMARY = 0
    FALLBACK = 1
    UNNAMED = 2


@dataclass(frozen=True)
class ScanCandidate:
    """A file or series with its inferred subject and image kind.

    Attributes:
        subject: The subject ID. Until subjects are assigned, the part of the name before the description, if any.
        kind: The most likely image kind, or None.
        reason: The evidence for `kind`, or the reason why the image is unused.
        exam_directory: The directory that all of the subject's scans must have in common, if any.
        open_contrasts: The contrasts that it may be. Empty if `kind` is conclusive.
        needs_voxels: Whether the voxels have yet to confirm `kind`, or choose from `open_contrasts`.
        is_ambiguous: Whether the user must confirm it.
        has_explicit_id: Whether a specification defines `subject`, so that directory names do not affect it.
        patient_id: The PatientID in its sidecar, which must not be displayed.
        labels: For tumour labels, the path of the `dataset.json` that defines them.
        seg_reference: For tumour labels, the scan that they were drawn on.
    """

    subject: str
    kind: ImageKind | None
    location: Location
    reason: str
    exam_directory: Path | None = None
    open_contrasts: frozenset[Contrast] = frozenset()
    needs_voxels: bool = False
    precedence: Precedence = Precedence.PRIMARY
    is_ambiguous: bool = False
    has_explicit_id: bool = False
    sequence: SequenceParameters = field(default_factory=SequenceParameters)
    patient_id: str = field(default="", repr=False)
    labels: str | None = None
    seg_reference: Contrast | None = None

    @property
    def path(self) -> Path:
        """The path of the file, or a directory of the series that is safe to display."""
        return self.location if isinstance(self.location, Path) else self.location.path

    @property
    def may_be_scan(self) -> bool:
        """Whether it is, or may be, one of the four contrasts."""
        return isinstance(self.kind, Contrast) or bool(self.open_contrasts)

    def with_classification(self, classification: SequenceClassification) -> "ScanCandidate":
        """Return a copy with the contrast, reason and open contrasts of `classification`."""
        contrast, reason, open_contrasts = classification
        precedence = self.precedence if contrast else Precedence.UNNAMED
        return replace(
            self,
            kind=contrast,
            reason=reason,
            open_contrasts=open_contrasts,
            needs_voxels=bool(open_contrasts),
            precedence=precedence,
        )

    def exclude(self, reason: str, possible_contrasts: frozenset[Contrast] = frozenset()) -> "ScanCandidate":
        """Return a copy that is unused for `reason`, and may be one of `possible_contrasts`."""
        return replace(self, kind=None, reason=reason, open_contrasts=possible_contrasts, needs_voxels=False)

    def format_name(self) -> str:
        """Return the file name, or the number, redacted description and key of the series."""
        location = self.location
        if isinstance(location, DicomSeries):
            return f"series {location.number} {location.description!r} #{location.key}"
        return self.path.name


def read_sidecar(path: Path) -> dict[str, Any]:
    """Return the fields of the JSON sidecar at `path`, or an empty dictionary if it is absent or invalid."""
    try:
        return read_json(path)
    except RecontrastError:
        return {}


def parse_sidecar_sequence(fields: Mapping[str, Any]) -> SequenceParameters:
    """Return the sequence parameters in the sidecar `fields`, whose times are in seconds."""
    repetition_time, echo_time, inversion_time = (
        1000 * parse_number(fields.get(name)) for name in ("RepetitionTime", "EchoTime", "InversionTime")
    )
    return SequenceParameters(
        str(fields.get("SeriesDescription") or ""),
        repetition_time,
        echo_time,
        inversion_time,
        frozenset(re.findall(r"[A-Z]+", f"{fields.get('ImageType', '')} {fields.get('ScanningSequence', '')}")),
        parse_contrast_agent(fields),
        str(fields.get("Modality") or "").upper().replace("MRI", "MR"),
    )
