"""Downstream evaluation: the effect of a synthetic scan on the user's tumour segmenter."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from recontrast.contrast import Contrast
from recontrast.datasets.discovery import find_images
from recontrast.datasets.labels import (
    LabelScheme,
    LabelSchemeSource,
    load_label_scheme,
    resolve_label_scheme,
    standardize_labels,
)
from recontrast.errors import RecontrastError, UsageError, summarize_error
from recontrast.evaluation.held_out import GroundTruth, HeldOutPrediction
from recontrast.io.reader import load
from recontrast.io.writer import save
from recontrast.metrics.segmentation import compute_dice, compute_hd95, get_tumour_regions
from recontrast.transforms.resample import resample_brain_to_reference, resample_to_reference
from recontrast.volume import Volume

_SCAN_PLACEHOLDERS = "{t1}, {t1c}, {t2}, {flair}"
_PLACEHOLDER_PATTERN = re.compile(rf"\{{({'|'.join(Contrast)}|out)\}}", re.IGNORECASE)


class Segmenter:
    """A command with placeholders for its scans and its output, which is run without a shell.

    `labels` is the label scheme of its output. By default, it is that of a `dataset.json` that it writes beside it.
    """

    def __init__(self, command: str, labels: LabelSchemeSource | None = None) -> None:
        self._label_scheme = load_label_scheme(labels) if labels else None
        try:
            self._arguments = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
        except ValueError as error:
            raise UsageError(f"--segmenter cannot be parsed: {summarize_error(error).lower()}") from error
        placeholders = {name.lower() for name in _PLACEHOLDER_PATTERN.findall(command)}
        self.contrasts = [contrast for contrast in Contrast if contrast in placeholders]
        if "out" not in placeholders or not self.contrasts:
            raise UsageError(
                f"--segmenter must contain {{out}} and one or more of {_SCAN_PLACEHOLDERS}, got {command!r}"
            )
        if unknown := [
            argument for argument in self._arguments if re.fullmatch(r"\{\w+\}", _PLACEHOLDER_PATTERN.sub("", argument))
        ]:
            raise UsageError(
                f"--segmenter has the unknown placeholder {unknown[0]}; expected {_SCAN_PLACEHOLDERS} or {{out}}"
            )
        if not shutil.which(self._arguments[0]):
            raise UsageError(
                f"--segmenter must start with an executable (no shell is used), got {self._arguments[0]!r}"
            )
        self._lock = threading.Lock()  # the command may need all GPU memory

    def __call__(self, scans: Mapping[Contrast, Volume]) -> tuple[Volume, LabelScheme]:
        """Segment `scans`, which have one grid, and return the result of `standardize_labels`.

        The command receives copies whose names do not reveal their origin.
        """
        with tempfile.TemporaryDirectory() as temporary_directory:
            paths = {name: Path(temporary_directory, f"case_{name}.nii.gz") for name in (*self.contrasts, "out")}
            for contrast in self.contrasts:
                save(scans[contrast], paths[contrast])
            arguments = [
                _PLACEHOLDER_PATTERN.sub(lambda match: str(paths[match[1].lower()]), argument)
                for argument in self._arguments
            ]
            try:
                with self._lock:
                    process = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
            except OSError as error:
                raise RecontrastError(f"the segmenter failed to start: {summarize_error(error)}") from error
            if process.returncode:
                last_line = (process.stderr.strip() or process.stdout.strip() or "no message").splitlines()[-1]
                raise RecontrastError(f"the segmenter exited with status {process.returncode}: {last_line}")
            label_paths = find_images(paths["out"]) if paths["out"].is_dir() else [paths["out"]]
            if len(label_paths) != 1 or not label_paths[0].exists():
                raise RecontrastError("the segmenter wrote no labels; expected one NIfTI file at, or into, {out}")
            labels = load(label_paths[0])
            if self._label_scheme:
                labels = replace(labels, name="the segmenter's output")
            labels, scheme = standardize_labels(labels, resolve_label_scheme(labels, self._label_scheme))
        reference = scans[self.contrasts[0]]
        if not labels.to_canonical().has_same_grid(reference.to_canonical()):
            raise RecontrastError("the segmenter's labels are not on the grid of its input scans")
        return labels.reorient_like(reference), scheme


class SegmentationEvaluator:
    """Scores one subject's segmentations against its labels or, if it has none, against that of the acquired scans."""

    def __init__(self, segmenter: Segmenter, ground_truth: GroundTruth, reference: Volume) -> None:
        self._segmenter = segmenter
        self._reference = reference
        self._scans = {
            contrast: resample_brain_to_reference(ground_truth.scans[contrast], reference)
            for contrast in segmenter.contrasts
        }
        acquired_labels, self.label_scheme = segmenter(self._scans)
        seg = ground_truth.seg
        self.protocol = "agreement" if seg is None else "segmentation"
        expected_labels = acquired_labels if seg is None else resample_to_reference(seg, reference, labels=True)
        self._regions = get_tumour_regions(expected_labels.data)
        if not (self.label_scheme.has_subregions and ground_truth.label_scheme.has_subregions):
            self._regions = {"whole": self._regions["whole"]}
        self.acquired_scores = self._score_labels(acquired_labels)

    def score_prediction(self, held_out: HeldOutPrediction) -> dict[str, float]:
        """Segment the scans with the target of `held_out` replaced by its prediction, and score the labels."""
        prediction = resample_brain_to_reference(held_out.prediction, self._reference)
        labels, _ = self._segmenter(self._scans | {held_out.target: prediction})
        return self._score_labels(labels)

    def _score_labels(self, labels: Volume) -> dict[str, float]:
        predicted_regions = get_tumour_regions(labels.data)
        scores = {}
        for name, region in self._regions.items():
            scores[f"dice_{name}"] = compute_dice(region, predicted_regions[name])
            scores[f"hd95_{name}"] = compute_hd95(region, predicted_regions[name], list(self._reference.spacing))
        return scores
