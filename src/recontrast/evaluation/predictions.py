"""Discovery and loading of another tool's synthetic scans."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from recontrast.contrast import Contrast
from recontrast.datasets.discovery import find_images
from recontrast.datasets.filenames import parse_filename
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError
from recontrast.evaluation.held_out import HeldOutPrediction
from recontrast.io.bids import make_bids_prefix
from recontrast.io.header_label import parse_label
from recontrast.io.reader import load
from recontrast.volume import Volume

_PREDICTION_TAG_PATTERN = re.compile(
    r"(?i)(^|[-_])(pred|predicted|prediction|syn|synth|synthetic|fake|generated|inference)(?=[-_.])"
)


def find_predictions(directory: Path, subjects: Sequence[Subject]) -> dict[str, dict[Contrast, Path]]:
    """Find the predictions in `directory`, which are named like scans, optionally with a tag such as `pred`."""
    ids_by_prefix = {make_bids_prefix(subject.id): subject.id for subject in subjects}
    candidates: dict[str, dict[Contrast, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in find_images(directory):
        for name in (path.name, _PREDICTION_TAG_PATTERN.sub("", path.name).lstrip("-_")):
            subject, kind = parse_filename(name)
            if (
                isinstance(kind, Contrast)
                and (prefix := make_bids_prefix(subject or path.parent.name)) in ids_by_prefix
            ):
                candidates[ids_by_prefix[prefix]][kind].append(path)
                break
    if not candidates:
        example = f"{subjects[0].id}_t2.nii.gz"
        raise RecontrastError(
            f"{directory}: no filename contains a subject id and a contrast; expected names like {example}"
        )
    return {
        name: {contrast: _select_prediction(paths) for contrast, paths in subject_paths.items()}
        for name, subject_paths in candidates.items()
    }


def read_predictions(
    paths: Mapping[Contrast, Path], scans: Mapping[Contrast, Volume], sources: Sequence[Contrast], notes: list[str]
) -> Iterator[HeldOutPrediction]:
    """Load the predictions at `paths` that have a ground truth in `scans`, and append any warnings to `notes`.

    The sources in a recontrast header label take precedence over `sources`.
    """
    for target in scans:
        if target not in paths:
            continue
        prediction = load(paths[target])
        reference = scans[target].to_canonical()
        if not any(prediction.to_canonical().has_same_grid(scan.to_canonical()) for scan in scans.values()):
            raise RecontrastError(
                f"{prediction.name}: it is not on the grid of {reference.name}; resample it to that grid"
            )
        if np.array_equal(prediction.to_canonical().data, reference.data):
            notes.append(f"{target.label}: the prediction is a copy of the acquired scan, and was not scored")
        else:
            label = parse_label(prediction.label)
            inputs = label.sources if label else tuple(source for source in sources if source is not target)
            yield HeldOutPrediction(inputs, target, prediction)


def _select_prediction(paths: Sequence[Path]) -> Path:
    """Return the only one of `paths`, or the only one whose name has a prediction tag."""
    tagged_paths = [path for path in paths if _PREDICTION_TAG_PATTERN.search(path.name)] or paths
    if len(tagged_paths) > 1:
        raise RecontrastError(f"{tagged_paths[0]} and {tagged_paths[1]} predict the same scan; remove one")
    return tagged_paths[0]
