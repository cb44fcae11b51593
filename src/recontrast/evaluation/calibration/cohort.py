"""Calibration of a model to a site's cohort."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from recontrast.contrast import Contrast
from recontrast.datasets.discovery import discover_subjects
from recontrast.datasets.runner import SubjectResult, map_subjects
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError, UsageError
from recontrast.evaluation.calibration.regression import MIN_PATIENT_COUNT, fit_direction
from recontrast.evaluation.calibration.samples import Hemisphere, VoxelSamples, sample_exam
from recontrast.evaluation.held_out import list_held_out_directions, validate_routes
from recontrast.evaluation.score_table import ScoreDirection
from recontrast.io.atomic import require_absent, write_atomically
from recontrast.io.inputs import protect_inputs, require_unprotected
from recontrast.models.calibration import DirectionCorrection, SiteCalibration
from recontrast.models.card import FORMAT_VERSION
from recontrast.models.container import replace_card
from recontrast.models.model import Model
from recontrast.preprocessing.checks import Check, parse_checks
from recontrast.preprocessing.pipeline import load_scans, preprocess_subject
from recontrast.typing import PathLike

# Voxels sampled per direction. The cohort's limit bounds the memory, down to the minimum per exam.
_MAX_COHORT_VOXELS = 400_000
_MAX_EXAM_VOXELS = 40_000
_MIN_EXAM_VOXELS = 2_000


@dataclass(frozen=True)
class Calibration:
    """The outputs of `calibrate`.

    Attributes:
        path: The calibrated model file.
        directions: Per direction, the fitted correction and its leave-one-patient-out scores.
        summary: Those scores as a plain-text table.
        failed: The error message of each subject that could not be used, by id.
    """

    path: Path
    directions: Sequence[DirectionCorrection]
    summary: str
    failed: Mapping[str, str]


class _SampledExam(NamedTuple):
    patient: str
    fingerprints: dict[Contrast, str]
    samples: dict[ScoreDirection, VoxelSamples]


def calibrate(
    cohort: PathLike,
    output: PathLike,
    *,
    model: Model | PathLike | None = None,
    routes: str = "main",
    allow: Iterable[Check | str] = (),
    cache: PathLike | None = None,
    allow_seen: bool = False,
    overwrite: bool = False,
) -> Calibration:
    """Fit a model's tone, input mix, blur, shading and uncertainty to a site's exams, and write the calibrated model.

    Each correction is kept only if it improves the scores of patients that were left out of its fit.

    Args:
        cohort: A directory of subjects, or a table from `scan`. At least two patients must have the same contrasts.
        output: The model file to write.
        model: A `Model` or its path. By default, the bundled model. An existing calibration is replaced.
        routes: The inputs to calibrate each contrast for: `t1`, `main` (T1, and all others), or `all` subsets.
        allow: The input checks to override, as in `synthesize`.
        cache: A directory for brain masks and registrations. By default, they are not stored.
        allow_seen: Accept subjects that the model was trained on, whose errors are unrepresentatively small.
        overwrite: Replace an existing `output`.

    Raises:
        RecontrastError: No direction has two usable patients. Otherwise, failed subjects are listed in the result.
    """
    model = model if isinstance(model, Model) else Model(model)
    output_path = Path(output).expanduser()
    routes = validate_routes(routes)
    checks = parse_checks(allow)
    if output_path.is_dir() or output_path.suffix.lower() != ".onnx":
        raise UsageError(f"output (--output) must be a file name that ends in .onnx, got {str(output)!r}")
    with protect_inputs(model.path, cohort):  # no scan has the extension .onnx
        require_unprotected([output_path])
    if not overwrite:
        require_absent([output_path])
    content = model.path.read_bytes()
    subjects = discover_subjects(cohort)
    sample_subject = partial(
        _sample_subject,
        model=model,
        routes=routes,
        allow=checks,
        cache_directory=None if cache is None else Path(cache).expanduser(),
        allow_seen=allow_seen,
        hemispheres={subject.id: "right" if index % 2 else "left" for index, subject in enumerate(subjects)},
        voxel_count=min(max(_MAX_COHORT_VOXELS // max(len(subjects), 1), _MIN_EXAM_VOXELS), _MAX_EXAM_VOXELS),
    )
    exams: list[_SampledExam] = []

    def collect_exam(result: SubjectResult) -> None:
        if result.payload:
            exams.append(result.payload)

    results = map_subjects(sample_subject, subjects, "Calibrating", on_result=collect_exam)
    errors = {result.id: result.error for result in results if result.error}
    patients = _group_by_patient(exams)
    if not (directions := _fit_directions(patients)):
        first_error = next((f"; {subject_id} failed: {error}" for subject_id, error in errors.items()), "")
        raise RecontrastError(
            f"calibration needs at least {MIN_PATIENT_COUNT} patients with the same two or more acquired contrasts; "
            f"usable patients: {len(patients)}{first_error}"
        )
    calibration = SiteCalibration(subjects=[exam.fingerprints for exam in exams], directions=directions)
    card = model.card.model_copy(update={"format_version": FORMAT_VERSION, "calibration": calibration})
    write_atomically({output_path: lambda path: path.write_bytes(replace_card(content, card))}, overwrite=overwrite)
    return Calibration(output_path, directions, calibration.format_summary(), errors)


def _sample_subject(
    subject: Subject,
    *,
    model: Model,
    routes: str,
    allow: Collection[Check],
    cache_directory: Path | None,
    allow_seen: bool,
    hemispheres: Mapping[str, Hemisphere],
    voxel_count: int,
) -> SubjectResult:
    """Preprocess the acquired scans of `subject`, and return a result whose payload is a `_SampledExam`."""
    acquired, _, _ = load_scans(subject.get_scan_locations())
    if not list_held_out_directions(model, acquired, acquired, routes):
        return SubjectResult(subject.id, "skipped", notes=["it has no scan that the model makes from its others"])
    fingerprints = {contrast: scan.compute_fingerprint() for contrast, scan in acquired.items()}
    training_fingerprints = {fingerprint for scans in model.card.data.subjects for fingerprint in scans.values()}
    for contrast, fingerprint in fingerprints.items():
        if fingerprint in training_fingerprints and not allow_seen:
            raise RecontrastError(
                f"{acquired[contrast].name}: the model was trained on it; exclude the subject, or use --allow-seen"
            )
    exam = preprocess_subject(acquired, subject.mask, allow, cache=cache_directory)
    samples = dict(sample_exam(model, exam, routes, voxel_count, hemispheres[subject.id]))
    return SubjectResult(subject.id, "ok", payload=_SampledExam(subject.patient, fingerprints, samples))


def _group_by_patient(exams: Sequence[_SampledExam]) -> list[list[_SampledExam]]:
    """Group the `exams` that have the same patient id or a scan in common."""
    components = DisjointSet(range(len(exams)))
    first_index_by_key: dict[str, int] = {}
    for index, exam in enumerate(exams):
        for key in (exam.patient, *exam.fingerprints.values()):
            components.merge(index, first_index_by_key.setdefault(key, index))
    return [[exams[index] for index in sorted(indices)] for indices in components.subsets()]


def _fit_directions(patients: Sequence[Sequence[_SampledExam]]) -> list[DirectionCorrection]:
    """Fit every direction that at least `MIN_PATIENT_COUNT` of `patients` have samples of."""
    samples: dict[ScoreDirection, dict[int, list[VoxelSamples]]] = defaultdict(lambda: defaultdict(list))
    for patient_index, exams in enumerate(patients):
        for exam in exams:
            for direction, exam_samples in exam.samples.items():
                samples[direction][patient_index].append(exam_samples)
    return [
        fit_direction(direction, list(samples[direction].values()))
        for direction in sorted(samples, key=lambda direction: (len(direction.sources), direction.target.channel))
        if len(samples[direction]) >= MIN_PATIENT_COUNT
    ]
