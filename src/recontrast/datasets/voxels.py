"""Classification by voxels, for the candidates that names and tags leave open."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from recontrast.contrast import Contrast
from recontrast.datasets.candidate import Precedence, ScanCandidate
from recontrast.datasets.sequences import T1_WEIGHTED
from recontrast.errors import RecontrastError
from recontrast.io.dicom.index import DicomSeries
from recontrast.io.reader import load, read_header_label
from recontrast.transforms.classification import Classification, classify_scan

_CONFIDENT_PROBABILITY = 0.9
_POSSIBLE_PROBABILITY = 0.05
_MIN_BRAIN_ML = 300  # below a newborn's brain, and above nearly all lesions


def resolve_exam(candidates: Sequence[ScanCandidate]) -> list[ScanCandidate]:
    """Resolve the open `candidates` of one exam. Voxels are read only if the result can change the selection."""
    candidates = _compare_t1_weighted(candidates)
    for precedence in Precedence:
        assigned = {
            candidate.kind
            for candidate in candidates
            if (candidate.precedence < precedence and not candidate.open_contrasts)
            and not read_header_label(candidate.location)
        }
        candidates = [
            resolve_candidate(candidate)
            if candidate.precedence is precedence and not (candidate.open_contrasts or {"mask"}) <= assigned
            else candidate
            for candidate in candidates
        ]
    return candidates


def resolve_candidate(candidate: ScanCandidate) -> ScanCandidate:
    """Classify the voxels of `candidate` if it needs that. An unreadable one keeps its open contrasts."""
    if not candidate.needs_voxels:
        return candidate
    candidate = replace(candidate, needs_voxels=False)
    if read_header_label(candidate.location):
        return (
            replace(candidate, open_contrasts=frozenset()) if candidate.kind else candidate.exclude("it is synthetic")
        )
    if candidate.kind is None and not _is_three_dimensional(candidate):
        return candidate.exclude("not a 3D image")
    try:
        volume = load(candidate.location)
    except RecontrastError as error:
        cause = str(error).removeprefix(f"{candidate.location}: ")
        return candidate if candidate.kind else replace(candidate, reason=cause)
    if candidate.kind != "mask":
        return _apply_classification(candidate, classify_scan(volume))
    millilitres = np.count_nonzero(volume.data > 0) * float(np.prod(volume.spacing)) / 1000
    if 0 < millilitres < _MIN_BRAIN_ML:
        return candidate.exclude(f"a mask of {millilitres:.0f} ml; expected at least {_MIN_BRAIN_ML} ml for a brain")
    return candidate


def _compare_t1_weighted(candidates: Sequence[ScanCandidate]) -> list[ScanCandidate]:
    """Open the T1-weighted scans that compete for one contrast, and close a pair that its agent tags distinguish."""
    group = [
        candidate
        for candidate in candidates
        if candidate.kind in T1_WEIGHTED and candidate.open_contrasts <= T1_WEIGHTED and not candidate.is_ambiguous
    ]
    evidence = {(candidate.kind, candidate.sequence.has_contrast_agent) for candidate in group}
    changes: dict[str, Any] = {}
    echo_times = {round(candidate.sequence.echo_time, 1) for candidate in group}
    is_one_protocol = len(echo_times) == 1 and 0 not in echo_times  # which excludes a field map beside a T1c
    is_competing = len(group) > 1 and len({(candidate.kind, candidate.precedence) for candidate in group}) == 1
    if len(group) == 2 and is_one_protocol and evidence == {(Contrast.T1, False), (Contrast.T1C, True)}:
        changes = {"open_contrasts": frozenset(), "needs_voxels": False}
    elif is_competing and (group[0].kind is Contrast.T1 or isinstance(group[0].location, DicomSeries)):
        # Scanners omit the agent, or copy it to all series of a study. Files that are named T1c stay so.
        changes = {"open_contrasts": T1_WEIGHTED, "needs_voxels": True}
    return [replace(candidate, **changes) if candidate in group else candidate for candidate in candidates]


def _is_three_dimensional(candidate: ScanCandidate) -> bool:
    """Return False if the header of `candidate` is readable and describes a 2D or 4D image."""
    with suppress(Exception):  # `load` reports the cause
        if isinstance(candidate.location, Path):
            image: Any = nib.load(candidate.location)
            return sum(size > 1 for size in image.shape) == 3
    return True


def _apply_classification(candidate: ScanCandidate, classification: Classification) -> ScanCandidate:
    """Combine the evidence in `candidate` with the `classification` of its voxels."""
    probabilities: dict[Contrast | None, float] = {None: classification.other}
    probabilities.update(classification.contrasts.items())
    contrast = max(probabilities, key=probabilities.__getitem__)
    is_confident = probabilities[contrast] >= _CONFIDENT_PROBABILITY
    reading = f"{contrast.label if contrast else 'none of the four contrasts'}, p = {probabilities[contrast]:.2f}"
    if contrast is None and is_confident:
        return candidate.exclude(f"by its voxels: {reading}")
    if contrast and (contrast is candidate.kind or (is_confident and contrast in candidate.open_contrasts)):
        return replace(candidate, kind=contrast, reason=f"by its voxels: {reading}", open_contrasts=frozenset())
    possible_contrasts = frozenset(name for name in Contrast if probabilities[name] >= _POSSIBLE_PROBABILITY)
    if not isinstance(candidate.kind, Contrast):
        return candidate.exclude(f"its voxels are inconclusive: {reading}", possible_contrasts)
    reason = f"{candidate.kind.label} by its name or tags, but by its voxels {reading}"
    return replace(candidate, reason=reason, open_contrasts=possible_contrasts, is_ambiguous=True)
