"""The result of synthesising one subject, and its serialisation to NIfTI or DICOM."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from recontrast.contrast import Contrast
from recontrast.errors import UsageError
from recontrast.inference.domain_shift import DomainShiftReport
from recontrast.inference.sidecar import make_sidecar, make_uncertainty_sidecar
from recontrast.io.atomic import Writer, write_atomically
from recontrast.io.bids import SYNTHETIC_ENTITY, make_bids_prefix, make_output_stem, make_uncertainty_filename
from recontrast.io.dicom.writer import quantize_to_int16, write_series
from recontrast.io.inputs import protect_inputs
from recontrast.io.writer import make_volume_writers
from recontrast.models.model import Model
from recontrast.preprocessing.checks import Check
from recontrast.preprocessing.exam import Exam
from recontrast.provenance.watermark.codec import WatermarkEncoder
from recontrast.typing import PathLike
from recontrast.utils import optional
from recontrast.volume import Volume


@dataclass(frozen=True, eq=False)
class Synthesis(Mapping[Contrast | str, Volume]):
    """A mapping from contrast to synthetic volume, such as `synthesis["t2"]`.

    Attributes:
        volumes: The synthetic volumes.
        exam: The preprocessed input scans.
        model: The model that generated the volumes.
        notes: The preprocessing steps that were applied to the inputs, and any warnings.
        watermark_encoders: The encoder of each volume that has a watermark.
        errors: The uncertainty maps, if requested: each volume's expected absolute error, in its intensity units.
        domain_shift: The intensity features of each input, and their ranges in the model's training data.
    """

    volumes: Mapping[Contrast, Volume]
    exam: Exam
    model: Model
    notes: tuple[str, ...] = ()
    watermark_encoders: Mapping[Contrast, WatermarkEncoder] = field(default_factory=dict)
    errors: Mapping[Contrast, Volume] = field(default_factory=dict)
    domain_shift: DomainShiftReport = field(default_factory=dict)

    @property
    def sources(self) -> tuple[Contrast, ...]:
        """The input contrasts."""
        return tuple(self.exam.scans)

    @property
    def overrides(self) -> tuple[Check, ...]:
        """The input checks that failed and were overridden."""
        return tuple(sorted(self.exam.overrides))

    def __getitem__(self, contrast: Contrast | str) -> Volume:
        return self.volumes[contrast]  # type: ignore[index]  # a Contrast equals and hashes as its string

    def __iter__(self) -> Iterator[Contrast]:
        return iter(self.volumes)

    def __len__(self) -> int:
        return len(self.volumes)

    def save(
        self,
        folder: PathLike,
        subject: str,
        *,
        format: str = "nifti",
        report: bool = False,
        overwrite: bool = False,
    ) -> dict[Contrast, Path]:
        """Write all volumes and their JSON sidecars atomically, and return the volumes' paths.

        Args:
            folder: The output directory.
            subject: The subject id to use in the filenames.
            format: `nifti`, or `dicom` for a directory with a derived series in the inputs' study.
            report: Also write an HTML report with four slices of each input and output.
            overwrite: Replace existing files.
        """
        output_directory = Path(folder).expanduser()
        paths, writers = self.make_writers(output_directory, subject, parse_output_format(format))
        if report and paths:
            report_path = output_directory / f"{make_bids_prefix(subject)}_{SYNTHETIC_ENTITY}_report.html"
            writers[report_path] = partial(self._write_report, subject)
        with protect_inputs(self.model.path, self.exam.mask, *self.exam.original_scans.values()):
            write_atomically(writers, overwrite=overwrite)
        return paths

    def make_writers(
        self, directory: Path, subject_id: str, format: str
    ) -> tuple[dict[Contrast, Path], dict[Path, Writer]]:
        """Return the path of each volume in `directory`, and the writer of each output file."""
        paths: dict[Contrast, Path] = {}
        writers: dict[Path, Writer] = {}
        for contrast, volume in self.volumes.items():
            stem = directory / make_output_stem(subject_id, contrast)
            encoder = self.watermark_encoders.get(contrast)
            if format == "dicom":
                paths[contrast] = stem
                quantized = quantize_to_int16(volume)
                encoder = encoder if encoder and encoder.is_decodable(quantized) else None
                study_file = volume.dicom_file or max(scan.dicom_file for scan in self.exam.scans.values())
                writers[stem] = partial(write_series, quantized, contrast, study_file, make_bids_prefix(subject_id))
            else:
                paths[contrast] = stem.with_suffix(".nii.gz")
                writers |= make_volume_writers(volume, paths[contrast])
            uncertainty_filename = make_uncertainty_filename(subject_id, contrast) if contrast in self.errors else None
            if uncertainty_filename:
                writers |= make_volume_writers(self.errors[contrast], directory / uncertainty_filename)
                sidecar_path = directory / uncertainty_filename.replace(".nii.gz", ".json")
                writers[sidecar_path] = _make_text_writer(make_uncertainty_sidecar(contrast, self.overrides))
            sidecar = make_sidecar(
                contrast,
                self.sources,
                self.model,
                key_kind=encoder.key_kind if encoder else "none",
                uncertainty_filename=uncertainty_filename,
                domain_shift=self.domain_shift,
                overrides=self.overrides,
                notes=self.notes,
            )
            writers[stem.with_suffix(".json")] = _make_text_writer(sidecar)
        return paths, writers

    def _write_report(self, subject_id: str, path: Path) -> None:
        from recontrast.visualization.html import build_synthesis_montage, write_page  # defers importing Pillow

        montage = build_synthesis_montage(self.exam.brains, self.volumes, self.errors)
        write_page(path, "synthesis.html", model=self.model, subjects=[(subject_id, self.notes, montage)])


def _make_text_writer(text: str) -> Writer:
    return partial(Path.write_text, data=text, encoding="utf-8")


def parse_output_format(format: str) -> str:
    """Validate `format` and return it in lower case. `dicom` requires the `clinical` extra."""
    if (name := format.lower()) not in ("nifti", "dicom"):
        raise UsageError(f"format (--format) must be nifti or dicom, got {format!r}")
    if name == "dicom":
        optional.require_extra("clinical", "writing DICOM")
    return name
