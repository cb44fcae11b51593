"""The preprocessing pipeline: loading, brain extraction, skull stripping, registration and validation."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recontrast.contrast import Contrast
from recontrast.errors import RecontrastError
from recontrast.io.dicom.index import require_same_patient
from recontrast.io.reader import VolumeSource, load
from recontrast.preprocessing import content_checks
from recontrast.preprocessing.cache import load_or_compute
from recontrast.preprocessing.checks import (
    Check,
    check_field_of_view,
    check_shape,
    enforce_check,
    estimate_coverage,
    may_include_skull,
)
from recontrast.preprocessing.exam import Exam, resample_mask
from recontrast.preprocessing.scan_statistics import ScanStatistics, compute_scan_statistics
from recontrast.provenance.watermark.detection import is_synthetic
from recontrast.transforms.alignment import MAX_COREGISTERED_OFFSET_MM, MAX_OFFSET_MM, GradientField, measure_alignment
from recontrast.transforms.classification import classify_scan
from recontrast.transforms.coarse_grid import resample_to_coarse_grid
from recontrast.transforms.intensity import extract_brain, is_placeholder
from recontrast.transforms.registration import INITIALIZATIONS, register_rigid
from recontrast.transforms.skull_stripping import build_brain_mask, predict_brain_logits
from recontrast.utils import optional
from recontrast.volume import Volume

_MIN_COVERAGE_FRACTION = 0.25
_WHOLE_BRAIN_FIELD_OF_VIEW_MM = 130


class LoadedScans(NamedTuple):
    """A subject's acquired and synthetic scans, and loading notes that contain no file names."""

    acquired: dict[Contrast, Volume]
    synthetic: dict[Contrast, Volume]
    notes: list[str]


def load_scans(sources: Mapping[Contrast, VolumeSource], key: str | None = None) -> LoadedScans:
    """Load `sources` and separate acquired from synthetic scans. Drop blank placeholders, unless all are blank.

    `key` is the user's watermark key, with which a scan may have been marked as synthetic.
    """
    loaded = LoadedScans({}, {}, [])
    for contrast, source in sources.items():
        scan = load(source)
        if is_synthetic(scan, key):
            loaded.synthetic[contrast] = scan
        elif is_placeholder(scan):
            loaded.notes.append(f"{contrast.label}: it is blank, and was treated as missing")
        else:
            loaded.acquired[contrast] = scan
            loaded.notes.extend(f"{contrast.label}: {note}" for note in scan.notes)
    if sources and not (loaded.acquired or loaded.synthetic):
        raise RecontrastError(f"{scan.name}: it is blank (constant intensity); expected at least one non-blank scan")
    return loaded


def load_acquired_scans(
    sources: Mapping[Contrast, VolumeSource], key: str | None = None
) -> tuple[dict[Contrast, Volume], list[str]]:
    """Load `sources` with `load_scans`, and return the scans and notes. Raise `RecontrastError` if one is synthetic."""
    acquired, synthetic, notes = load_scans(sources, key)
    for scan in synthetic.values():
        raise RecontrastError(f"{scan.name}: it is synthetic; expected an acquired scan. Remove it from the inputs")
    return acquired, notes


def preprocess_subject(
    sources: Mapping[Contrast, VolumeSource],
    mask: VolumeSource | None = None,
    allow: Collection[Check] = (),
    *,
    reference: Contrast | None = None,
    cache: Path | None = None,
) -> Exam:
    """Load, skull-strip, register and validate one subject's scans.

    Skull stripping and registration run only where necessary. Registration requires the `clinical` extra.

    Args:
        sources: At least one scan, in any orientation, voxel size and intensity scale. Files are read with
            `load_acquired_scans`. A mapping of only `Volume`s is assumed to come from that function or `load_scans`.
        mask: A brain mask on any grid, which replaces skull stripping.
        allow: The checks that may fail. No correction is attempted for them.
        reference: The scan that keeps its affine and defines the output grid. Defaults to the highest resolution.
        cache: A directory in which brain masks and registrations are cached.
    """
    scans = {contrast: source for contrast, source in sources.items() if isinstance(source, Volume)}
    if len(scans) < len(sources):
        scans, _ = load_acquired_scans(sources)
    require_same_patient(scans)
    state = _PipelineState(scans, dict(scans), None if mask is None else load(mask), allow, cache)
    for contrast in scans:
        state.update_brain(contrast)
        state.enforce_check(Check.CONTRAST, content_checks.find_discrete_value_problem(state.brains[contrast]))
    _detect_skulls(state)
    fixed_contrast = _select_fixed_contrast(state)
    _compute_brain_mask(state, fixed_contrast)
    for contrast in scans:  # before registration, which would report a wrong image as another patient's
        _check_content(state, contrast, is_brain_final=state.mask is None or contrast is fixed_contrast)
    for contrast in scans:
        if contrast is not fixed_contrast:
            _align_scan(state, contrast, fixed_contrast)
    for contrast, brain in state.brains.items():
        state.overrides += check_shape(brain.name, state.statistics[contrast], allow)
    _check_duplicates(state)
    original_scans = {fixed_contrast: scans[fixed_contrast], **scans}
    exam = Exam(state.registered_scans, state.brains, original_scans, state.mask, reference)
    _check_coverage(state, exam.partial_coverage)
    return replace(_restore_reference_affine(exam), overrides=frozenset(state.overrides), notes=tuple(state.notes))


@dataclass
class _PipelineState:
    """The inputs and intermediate results that the stages share. `heads` holds the scans that include the skull."""

    original_scans: Mapping[Contrast, Volume]
    registered_scans: dict[Contrast, Volume]
    mask: Volume | None
    allow: Collection[Check]
    cache_directory: Path | None
    brains: dict[Contrast, Volume] = field(default_factory=dict)
    statistics: dict[Contrast, ScanStatistics] = field(default_factory=dict)
    gradient_fields: dict[Contrast, GradientField] = field(default_factory=dict)
    heads: dict[Contrast, Volume] = field(default_factory=dict)
    overrides: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def update_brain(self, contrast: Contrast) -> None:
        """Extract the brain of `contrast` with the current mask and registration, and compute its statistics."""
        scan = self.registered_scans[contrast].to_canonical()
        self.brains[contrast] = extract_brain(scan, None if self.mask is None else resample_mask(self.mask, scan))
        check_field_of_view(self.brains[contrast])
        self.statistics[contrast] = compute_scan_statistics(self.brains[contrast])
        self.gradient_fields.pop(contrast, None)

    def enforce_check(self, check: Check, problem: str | None) -> None:
        """Raise `RecontrastError` for `problem`, or record the override if `check` is allowed to fail."""
        self.overrides += enforce_check(check, problem, self.allow)

    def get_gradient_field(self, contrast: Contrast) -> GradientField:
        """Return the gradient field of the current brain of `contrast`, which is computed on first use."""
        if contrast not in self.gradient_fields:
            self.gradient_fields[contrast] = GradientField.from_brain(self.brains[contrast])
        return self.gradient_fields[contrast]


def _detect_skulls(state: _PipelineState) -> None:
    """Add the scans that need skull stripping to `state.heads`, unless the caller supplied a mask."""
    if state.mask is not None:
        return
    for contrast, brain in state.brains.items():
        if not may_include_skull(state.statistics[contrast]):
            continue
        if Check.SKULL not in state.allow:
            state.heads[contrast] = brain
        else:  # report the skull now, or it would be reported as a misalignment
            check_shape(brain.name, state.statistics[contrast], state.allow)


def _select_fixed_contrast(state: _PipelineState) -> Contrast:
    """Select the registration target: the first contrast whose field of view is within 10% of the largest.

    Scans on the grid of the mask are preferred, or skull-stripped scans if there is no mask.
    """
    scans = state.original_scans
    if state.mask is None:
        candidates = [contrast for contrast in scans if contrast not in state.heads]
    else:
        mask_grid = state.mask.to_canonical()
        candidates = [contrast for contrast, scan in scans.items() if scan.to_canonical().has_same_grid(mask_grid)]
    extents_mm = {
        contrast: min((brain.shape * brain.spacing).min(), _WHOLE_BRAIN_FIELD_OF_VIEW_MM)
        for contrast, brain in state.brains.items()
        if contrast in (candidates or scans)
    }
    return next(contrast for contrast in Contrast if extents_mm.get(contrast, 0) >= 0.9 * max(extents_mm.values()))


def _compute_brain_mask(state: _PipelineState, fixed_contrast: Contrast) -> None:
    """Set `state.mask` from the scan of `fixed_contrast`, if any scan includes the skull."""
    if not state.heads:
        return
    if fixed_contrast in state.heads:
        head = resample_to_coarse_grid(state.heads[fixed_contrast])
        logits = load_or_compute(state.cache_directory, "brain", [head], partial(predict_brain_logits, head))
        state.mask = build_brain_mask(head.with_data(logits))
        state.update_brain(fixed_contrast)
    else:
        state.mask = state.brains[fixed_contrast].with_data(state.brains[fixed_contrast].data > 0)
    state.notes.append(f"the skull was stripped, with a mask from the {fixed_contrast.label}")


def _check_content(state: _PipelineState, contrast: Contrast, *, is_brain_final: bool) -> None:
    """Classify the scan of `contrast`, reject wrong axes or a different contrast, and add a note for ghosting.

    If `is_brain_final`, the size is checked first, because the classifier depends on a correct voxel size.
    """
    brain = state.brains[contrast]
    statistics = state.statistics[contrast]
    if is_brain_final and Check.SIZE in check_shape(brain.name, statistics, state.allow):
        return
    classification = classify_scan(brain if state.mask is None else state.original_scans[contrast])
    state.enforce_check(Check.AXES, content_checks.find_axes_problem(brain.name, classification, statistics))
    problem = content_checks.find_contrast_problem(brain.name, classification, contrast, statistics)
    state.enforce_check(Check.CONTRAST, problem)
    if content_checks.has_ghosting(brain, classification):
        state.notes.append(f"{contrast.label}: it appears to have heavy motion ghosting, so expect more error")


def _check_duplicates(state: _PipelineState) -> None:
    """Reject one scan that was passed as two contrasts."""
    for first, second in itertools.combinations(state.brains, 2):
        names = (f"the {first.label} ({state.brains[first].name})", f"the {second.label} ({state.brains[second].name})")
        fields = (state.get_gradient_field(first), state.get_gradient_field(second))
        state.enforce_check(Check.CONTRAST, content_checks.find_duplicate_problem(names, fields))


def _align_scan(state: _PipelineState, contrast: Contrast, fixed_contrast: Contrast) -> None:
    """Register `contrast` to `fixed_contrast` if it is misaligned or includes the skull.

    Without the `clinical` extra, a head is accepted if its header already aligns it.
    """
    can_register = optional.is_extra_installed("clinical")
    if contrast in state.heads and not can_register:
        state.update_brain(contrast)
    if (contrast not in state.heads or not can_register) and _is_aligned(state, contrast, fixed_contrast):
        return
    moving_name = state.original_scans[contrast].name
    fixed_name = state.brains[fixed_contrast].name
    problem = (
        f"{moving_name}: it is not aligned with {fixed_name}; "
        "register the scans first if they are of the same patient, or omit one"
    )
    if not can_register:
        problem += f". Automatic registration requires {optional.format_install_hint('clinical')}"
    elif Check.ALIGNMENT not in state.allow:
        if _register_scan(state, contrast, fixed_contrast):
            return
        problem = (
            f"{moving_name}: it cannot be registered to {fixed_name}, because their anatomy differs; "
            "expected scans of the same patient's head"
        )
    state.enforce_check(Check.ALIGNMENT, problem)
    if contrast in state.heads and can_register:
        state.update_brain(contrast)


def _is_aligned(state: _PipelineState, contrast: Contrast, fixed_contrast: Contrast) -> bool:
    """Return whether the brains of `contrast` and `fixed_contrast` have the same anatomy at the same position."""
    score = measure_alignment(state.get_gradient_field(fixed_contrast), state.get_gradient_field(contrast))
    fixed_grid = state.original_scans[fixed_contrast].to_canonical()
    has_same_grid = state.original_scans[contrast].to_canonical().has_same_grid(fixed_grid)
    return score.is_match(MAX_COREGISTERED_OFFSET_MM if has_same_grid else MAX_OFFSET_MM)


def _register_scan(state: _PipelineState, contrast: Contrast, fixed_contrast: Contrast) -> bool:
    """Register `contrast` to `fixed_contrast`, trying the initializations in order. Return whether one succeeded."""
    scan = state.original_scans[contrast]
    fixed = state.brains[fixed_contrast]
    moving = state.heads.get(contrast) or extract_brain(scan.to_canonical())
    moving_field = GradientField.from_brain(moving)

    def is_match(transform: NDArray[np.float64], max_offset_mm: float = np.inf) -> bool:
        registered_field = replace(moving_field, affine=transform @ moving_field.affine)
        return measure_alignment(state.get_gradient_field(fixed_contrast), registered_field).is_match(max_offset_mm)

    for initialization in INITIALIZATIONS:
        register = partial(register_rigid, moving, fixed, initialization, is_match)
        transform = load_or_compute(state.cache_directory, f"move-{initialization}", [moving, fixed], register)
        if np.isfinite(transform).all() and is_match(transform, MAX_COREGISTERED_OFFSET_MM):
            state.registered_scans[contrast] = scan.apply_transform(transform)
            state.update_brain(contrast)
            shift_mm = np.linalg.norm(fixed.apply_transform(transform).get_corners() - fixed.get_corners(), axis=1)
            state.notes.append(
                f"{contrast.label}: it was registered to the {fixed_contrast.label}, by up to {shift_mm.max():.1f} mm"
            )
            return True
    return False


def _check_coverage(state: _PipelineState, partial_coverage: Mapping[Contrast, float]) -> None:
    """Add a note for every scan that lacks part of the brain. Reject a low fraction in `partial_coverage`."""
    for contrast, statistics in state.statistics.items():
        if contrast not in partial_coverage and (estimate := estimate_coverage(statistics)) is not None:
            state.notes.append(
                f"{contrast.label}: its field of view cuts through the brain; it covers about {estimate:.0%} of a "
                f"typical brain ({statistics.volume_ml:.0f} ml), and the outputs cover no more"
            )
    for contrast, fraction in partial_coverage.items():
        if fraction < _MIN_COVERAGE_FRACTION:
            problem = (
                f"{state.original_scans[contrast].name}: it covers only {fraction:.0%} of the brain in the other "
                f"scans; expected at least {_MIN_COVERAGE_FRACTION:.0%}. Remove it from the inputs"
            )
            state.enforce_check(Check.ALIGNMENT, problem)
        state.notes.append(f"{contrast.label}: it covers {fraction:.0%} of the brain, and was used only there")


def _restore_reference_affine(exam: Exam) -> Exam:
    """Apply one rigid transform to all volumes of `exam`, so that the reference scan has its original affine."""
    reference = exam.reference
    original_scan = exam.original_scans[reference]
    if exam.scans[reference] is original_scan:
        return exam
    transform = original_scan.affine @ np.linalg.inv(exam.scans[reference].affine)
    scans = {contrast: scan.apply_transform(transform) for contrast, scan in exam.scans.items()}
    return replace(
        exam,
        scans=scans | {reference: original_scan},
        brains={contrast: brain.apply_transform(transform) for contrast, brain in exam.brains.items()},
        mask=exam.mask.apply_transform(transform) if exam.mask else None,
        requested_reference=reference,
    )
