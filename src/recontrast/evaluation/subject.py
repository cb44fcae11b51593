"""Validation of one subject: hold out each contrast, predict it, and score the prediction and the baselines."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from recontrast.contrast import Contrast, join_labels
from recontrast.datasets.runner import SubjectResult
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError
from recontrast.evaluation.baselines import apply_lookup_table, select_baseline_source
from recontrast.evaluation.held_out import GroundTruth, HeldOutPrediction, predict_held_out
from recontrast.evaluation.predictions import read_predictions
from recontrast.evaluation.score import ScoreResult, Scores
from recontrast.evaluation.score_table import ACQUIRED, MODEL, UNKNOWN_LABELS, UNKNOWN_SEGMENTER_LABELS, ScoreDirection
from recontrast.evaluation.segmenter import SegmentationEvaluator, Segmenter
from recontrast.io.header_label import parse_label
from recontrast.models.model import Model
from recontrast.preprocessing.checks import Check
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.pipeline import load_scans, preprocess_subject
from recontrast.visualization.slices import Montage, SliceExtractor
from recontrast.volume import FloatArray, Volume


@dataclass
class EvaluationData:
    """The data accumulated while a subject is validated, which is the payload of its `SubjectResult`."""

    notes: list[str] = field(default_factory=list)
    flags: set[str] = field(default_factory=set)
    scores: dict[tuple[ScoreDirection, str], Scores] = field(default_factory=dict)
    slice_scores: dict[tuple[ScoreDirection, str], dict[str, FloatArray]] = field(default_factory=dict)
    montage: Montage = field(default_factory=list)
    segmenter_error: str = ""

    def add_result(self, direction: ScoreDirection, method: str, result: ScoreResult) -> None:
        """Store the scores and the slice scores in `result`."""
        self.scores[direction, method], self.slice_scores[direction, method] = result

    def record_segmenter_error(self, error: RecontrastError) -> None:
        """Store `error`, which fails the subject but keeps its image scores."""
        self.segmenter_error = str(error)


@dataclass(frozen=True, kw_only=True)
class SubjectValidator:
    """Validates one subject per call. The fields are the parsed arguments of `validate`."""

    model: Model
    predictions: Mapping[str, Mapping[Contrast, Path]] | None
    sources: Sequence[Contrast]
    routes: str
    inference_options: Mapping[str, bool]
    segmenter: Segmenter | None
    protocols: Mapping[str, bool]
    allow: Collection[Check]
    cache_directory: Path
    allow_seen: bool
    allow_synthetic: bool

    def __call__(self, subject: Subject) -> SubjectResult:
        data = EvaluationData()
        if self.predictions is None or subject.id in self.predictions:
            self._evaluate_subject(subject, data)
        if not data.scores:
            reason = (
                "no prediction of an acquired scan"
                if self.predictions
                else "no scan that the model makes from its others"
            )
            return SubjectResult(subject.id, "skipped", notes=[*data.notes, f"it has {reason}"])
        error = data.segmenter_error
        return SubjectResult(subject.id, "failed" if error else "ok", notes=data.notes, error=error, payload=data)

    def _evaluate_subject(self, subject: Subject, data: EvaluationData) -> None:
        acquired, synthetic, notes = load_scans(subject.get_scan_locations())
        data.notes += notes
        if synthetic and not self.allow_synthetic:
            name = next(iter(synthetic.values())).name
            raise RecontrastError(
                f"{name}: it is synthetic; expected an acquired ground truth. Remove it, or use --allow-synthetic"
            )
        if not acquired or (self.predictions is None and len(acquired) + len(synthetic) < 2):
            return
        if synthetic:
            data.flags.add("synthetic_truth")
        predictions: Iterable[HeldOutPrediction] = []
        if self.predictions is not None:
            paths = self.predictions[subject.id]
            predictions = list(read_predictions(paths, acquired | synthetic, self.sources, data.notes))
        labels = (parse_label(held_out.prediction.label) for held_out in predictions)
        if self.predictions is None or any(label and label.model == self.model.id for label in labels):
            data.flags |= self._check_training_overlap(acquired.values())
        exam = preprocess_subject(acquired, subject.mask, self.allow, cache=self.cache_directory)
        data.notes += [*exam.notes, *(f"the {check} check was overridden" for check in sorted(exam.overrides))]
        predictions = [
            held_out._replace(prediction=exam.apply_registration(held_out.prediction)) for held_out in predictions
        ]
        ground_truth = GroundTruth.from_exam(exam, subject, synthetic)
        if self.predictions is None:
            predictions = predict_held_out(self.model, exam, ground_truth.scans, self.routes, **self.inference_options)
        self._score_predictions(predictions, exam, ground_truth, data)
        uses_subregions = self.segmenter or any(direction.target is Contrast.T1C for direction, _ in data.scores)
        if uses_subregions and ground_truth.label_scheme.warning:
            data.flags.add(UNKNOWN_LABELS)
            data.notes.append(ground_truth.label_scheme.warning)

    def _check_training_overlap(self, scans: Iterable[Volume]) -> set[str]:
        """Return the flag `seen` if one of `scans` is in the model's training data. Raise unless `allow_seen`."""
        fingerprints = self.model.card.seen_fingerprints
        training_scan = next((scan for scan in scans if scan.compute_fingerprint() in fingerprints), None)
        if training_scan and not self.allow_seen:
            raise RecontrastError(
                f"{training_scan.name}: the model was trained or calibrated on it; "
                "exclude the subject, or use --allow-seen"
            )
        return {"seen"} if training_scan else set()

    def _score_predictions(
        self, predictions: Iterable[HeldOutPrediction], exam: Exam, ground_truth: GroundTruth, data: EvaluationData
    ) -> None:
        """Add to `data` the model, baseline and segmentation scores and the montage row of each prediction."""
        reference = ground_truth.scans[exam.reference]
        extractor = SliceExtractor(reference, ground_truth.seg)
        evaluator = self._create_segmentation_evaluator(ground_truth, reference, data)
        slices = {contrast: extractor.extract_slices(scan) for contrast, scan in ground_truth.scans.items()}
        baselines: dict[tuple[Contrast, Contrast], dict[str, ScoreResult]] = {}
        for held_out in predictions:
            sources, target, prediction, uncertainty_map, warnings = held_out
            direction = ScoreDirection(sources, target)
            result = ground_truth.evaluate_prediction(target, prediction, uncertainty_map, **self.protocols)
            data.add_result(direction, MODEL, result)
            scores = result.scores
            data.notes += [warning for warning in warnings if warning not in data.notes]

            inputs = exam.scans.keys() & sources or exam.scans.keys() - {target}
            source = select_baseline_source(inputs) if inputs else None
            if source:
                if (source, target) not in baselines:
                    baselines[source, target] = self._score_baselines(ground_truth, source, target)
                for method, baseline_result in baselines[source, target].items():
                    data.add_result(direction, method, baseline_result)

            row = extractor.build_comparison_row(
                "{}: PSNR {psnr:.2f}, SSIM {ssim:.3f}".format(direction, **scores["brain"]),
                (source, slices[source]) if source else None,
                target,
                slices[target],
                prediction,
                "synthetic_truth" in data.flags and target not in exam.scans,
            )
            if uncertainty_map:
                row.panels.append(
                    extractor.build_uncertainty_panel(uncertainty_map, prediction, slices[target].window_max)
                )
            data.montage.append(row)

            if evaluator and self.segmenter and target in self.segmenter.contrasts and not data.segmenter_error:
                try:
                    scores[evaluator.protocol] = evaluator.score_prediction(held_out)
                    data.scores[direction, ACQUIRED] = {evaluator.protocol: evaluator.acquired_scores}
                except RecontrastError as error:
                    data.record_segmenter_error(error)

    def _score_baselines(self, ground_truth: GroundTruth, source: Contrast, target: Contrast) -> dict[str, ScoreResult]:
        scan = ground_truth.scans[source]
        predictions = {"copy": scan, "lookup": apply_lookup_table(scan, source, target)}
        return {
            method: ground_truth.evaluate_prediction(target, volume, None, **self.protocols)
            for method, volume in predictions.items()
        }

    def _create_segmentation_evaluator(
        self, ground_truth: GroundTruth, reference: Volume, data: EvaluationData
    ) -> SegmentationEvaluator | None:
        """Segment the acquired scans. Return None if there is no segmenter, it lacks an input, or it fails."""
        if self.segmenter is None:
            return None
        if missing := [contrast for contrast in self.segmenter.contrasts if contrast not in ground_truth.scans]:
            data.notes.append(f"the segmenter was not run, since there is no {join_labels(missing)}")
            return None
        try:
            evaluator = SegmentationEvaluator(self.segmenter, ground_truth, reference)
        except RecontrastError as error:
            data.record_segmenter_error(error)
            return None
        if evaluator.label_scheme.warning:
            data.flags.add(UNKNOWN_SEGMENTER_LABELS)
        return evaluator
