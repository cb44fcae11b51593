"""Prediction of held-out contrasts from a subject's other scans, and scoring against the ground truth."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple, Self

from recontrast.contrast import Contrast
from recontrast.datasets.labels import BRATS, LabelScheme
from recontrast.datasets.subject import Subject
from recontrast.errors import UsageError
from recontrast.evaluation.score import ScoreResult, Scores, compute_scores
from recontrast.inference.domain_shift import format_domain_shift_warnings
from recontrast.inference.generation import generate_contrasts
from recontrast.models.model import Model
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.tumour_labels import load_tumour_labels
from recontrast.transforms.resample import resample_brain_to_reference, resample_to_reference
from recontrast.volume import Volume


class HeldOutPrediction(NamedTuple):
    """A synthetic scan with its optional uncertainty map and domain-shift warnings. `sources` is empty if unknown."""

    sources: tuple[Contrast, ...]
    target: Contrast
    prediction: Volume
    uncertainty_map: Volume | None = None
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class GroundTruth:
    """A subject's skull-stripped scans and tumour labels, registered to each other but on their native grids.

    `seg` and `label_scheme` are a result of `standardize_labels`.
    """

    scans: Mapping[Contrast, Volume]
    seg: Volume | None
    partial_coverage: bool = False
    label_scheme: LabelScheme = BRATS

    @classmethod
    def from_exam(
        cls, exam: Exam, subject: Subject | None, extra_scans: Mapping[Contrast, Volume] | None = None
    ) -> Self:
        """Skull-strip the scans of `exam` and `extra_scans`, which are never model inputs. Load `subject`'s labels."""
        registered = {contrast: exam.apply_registration(scan) for contrast, scan in (extra_scans or {}).items()}
        scans = registered | dict(exam.scans)
        stripped = {contrast: exam.apply_brain_mask(scans[contrast]) for contrast in Contrast if contrast in scans}
        seg, label_scheme = (subject and load_tumour_labels(subject, exam)) or (None, BRATS)
        return cls(stripped, seg, bool(exam.partial_coverage), label_scheme)

    def score(
        self, target: Contrast, prediction: Volume, uncertainty_map: Volume | None = None, **protocols: bool
    ) -> Scores:
        """Return the scores of `evaluate_prediction`."""
        return self.evaluate_prediction(target, prediction, uncertainty_map, **protocols).scores

    def evaluate_prediction(
        self, target: Contrast, prediction: Volume, uncertainty_map: Volume | None = None, **protocols: bool
    ) -> ScoreResult:
        """Score `prediction` on the grid of the `target` scan. With `partial_coverage`, score only their overlap."""
        reference = self.scans[target]
        prediction = resample_brain_to_reference(prediction, reference)
        uncertainty_map = uncertainty_map and resample_brain_to_reference(uncertainty_map, reference)
        seg = None if self.seg is None else resample_to_reference(self.seg, reference, labels=True)
        if self.partial_coverage:
            overlap_mask = (reference.data > 0) & (prediction.data > 0)
            reference = reference.with_data(reference.data * overlap_mask)
            prediction = prediction.with_data(prediction.data * overlap_mask)
            seg = seg and seg.with_data(seg.data * overlap_mask)
        use_enhancing = target is Contrast.T1C and self.label_scheme.has_subregions
        return compute_scores(
            reference, prediction, seg, use_enhancing=use_enhancing, uncertainty_map=uncertainty_map, **protocols
        )


def validate_routes(routes: str) -> str:
    """Return `routes` if it is `t1`, `main` or `all`, and raise `UsageError` otherwise."""
    if routes not in ("t1", "main", "all"):
        raise UsageError(f"routes (--routes) must be t1, main or all, got {routes!r}")
    return routes


def list_held_out_directions(
    model: Model, contrasts: Collection[Contrast], targets: Collection[Contrast], routes: str
) -> dict[tuple[Contrast, ...], list[Contrast]]:
    """Return the `targets` to predict from each set of sources among the acquired `contrasts`.

    `routes` selects the inputs. `main` uses T1 alone, and all other scans. `t1` uses T1 alone, or all other scans if
    there is no T1. `all` uses every subset. A model with a fixed direction is evaluated only in that direction.
    """
    card = model.card
    acquired = [contrast for contrast in contrasts if contrast in card.contrasts]
    targets = [contrast for contrast in targets if contrast in model.targets]
    if card.route:
        source_sets = [tuple(card.route.sources)] if set(card.route.sources) <= set(acquired) else []
    elif routes == "all":
        source_sets = [subset for size in range(1, len(Contrast)) for subset in combinations(acquired, size)]
    else:
        source_sets = [(Contrast.T1,)] if Contrast.T1 in acquired else []
        if routes == "main" or not source_sets:
            t1_last = sorted(targets, key=lambda contrast: contrast is Contrast.T1)
            source_sets += (tuple(contrast for contrast in acquired if contrast is not target) for target in t1_last)
    directions = {sources: [contrast for contrast in targets if contrast not in sources] for sources in source_sets}
    return {sources: held_out for sources, held_out in directions.items() if sources and held_out}


def predict_held_out(
    model: Model, exam: Exam, targets: Collection[Contrast], routes: str = "main", **options: Any
) -> Iterator[HeldOutPrediction]:
    """Predict `targets` in the directions of `list_held_out_directions`, passing `options` to `generate_contrasts`."""
    for sources, held_out in list_held_out_directions(model, exam.scans, targets, routes).items():
        generated = generate_contrasts(model, exam.select_contrasts(sources), held_out, **options)
        warnings = format_domain_shift_warnings(generated.domain_shift)
        for target, prediction in generated.volumes.items():
            yield HeldOutPrediction(sources, target, prediction, generated.uncertainty_maps.get(target), warnings)
