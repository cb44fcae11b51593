"""The fields of a trained model's card: training data, earlier stages, command line and validation scores."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError, summarize_error
from recontrast.evaluation.held_out import GroundTruth, predict_held_out
from recontrast.evaluation.score import Scores
from recontrast.evaluation.score_table import MODEL, ScoreDirection, ScoreKey, ScoreTable
from recontrast.evaluation.summary import ENHANCEMENT, LESION_CONTRAST, PSNR, SHARPNESS, SSIM, UNCERTAINTY
from recontrast.inference.domain_shift import extend_feature_ranges
from recontrast.metrics.statistics import compute_sample_mean
from recontrast.models.card import DirectionScores, TrainingData, TrainingStage
from recontrast.models.model import Model
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.training.data.cache import CachedSubject
from recontrast.typing import PathLike

ScoredDirection = tuple[Subject, ScoreDirection, Scores]
"""A subject, a direction, and the subject's scores in that direction."""

_DEFAULT_TERMS = "Not stated. These weights carry the terms of the scans that they were trained on."


def read_terms(path: PathLike | None) -> str:
    """Read the training data's terms of use from `path`, or return the default text if it is None."""
    try:
        return _DEFAULT_TERMS if path is None else Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise RecontrastError(f"{path}: not readable as UTF-8 text ({summarize_error(error)})") from error


def describe_training_data(terms: str, subjects: Sequence[CachedSubject], initial_model: Model | None) -> TrainingData:
    """Return the `terms`, fingerprints and feature ranges of `subjects`, merged with those of `initial_model`."""
    fingerprints = [entry.fingerprints for entry in subjects]
    statistics = (
        (contrast, entry.intensity_statistics[contrast.channel])
        for entry in subjects
        for contrast in entry.fingerprints
    )
    if initial_model is None:
        return TrainingData(terms=terms, subjects=fingerprints, ranges=extend_feature_ranges({}, statistics))
    initial_data = initial_model.card.data
    if terms != initial_data.terms:
        terms += f"\n\nFine-tuned from model {initial_model.id}, whose terms apply too:\n\n{initial_data.terms}"
    return TrainingData(
        terms=terms,
        subjects=fingerprints + [subject for subject in initial_data.subjects if subject not in fingerprints],
        ranges=extend_feature_ranges(initial_data.ranges, statistics),
    )


def get_earlier_stages(initial_model: Model | None) -> list[TrainingStage]:
    """Return all training stages of `initial_model`, oldest first."""
    if initial_model is None:
        return []
    card = initial_model.card
    last_stage = TrainingStage(
        model=initial_model.id, command=card.command, recipe=card.recipe, steps=card.steps, minutes=card.minutes
    )
    return [*card.earlier, last_stage]


def format_command_line(cohort_path: PathLike, flags: Mapping[str, object]) -> str:
    """Format a `recontrast train` command. Absolute paths are reduced to their names, because cards are published.

    In `flags`, a list value repeats the flag, and None omits it.
    """
    arguments = ["recontrast", "train", _format_argument(cohort_path)]
    for flag, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            if value is not None:
                arguments += [flag, _format_argument(value)]
    return shlex.join(arguments)


def _format_argument(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        return f"{value:g}" if isinstance(value, float) else str(value)
    path = Path(value)
    return path.name if path.is_absolute() else path.as_posix()


def score_subject(model: Model, entry: CachedSubject, routes: str) -> list[ScoredDirection]:
    """Predict and score the acquired contrasts of `entry` in the directions that `routes` selects, like `validate`."""
    subject = entry.subject
    locations = {contrast: subject.scans[contrast] for contrast in entry.fingerprints}
    exam = preprocess_subject(locations, subject.mask, entry.allow, cache=entry.path.parent)
    ground_truth = GroundTruth.from_exam(exam, subject)
    return [
        (
            subject,
            ScoreDirection(result.sources, result.target),
            ground_truth.score(result.target, result.prediction, result.uncertainty_map),
        )
        for result in predict_held_out(model, exam, exam.scans, routes, uncertainty=model.card.architecture.heads)
    ]


def summarize_scores(results: Iterable[ScoredDirection]) -> list[DirectionScores]:
    """Average `results` over the patients, for each direction."""
    table = ScoreTable()
    for subject, direction, scores in results:
        table.add(subject.id, direction, MODEL, scores)
        table.patients[subject.id] = subject.patient
    return [_summarize_direction(table, direction) for direction in table.get_routes()]


def _summarize_direction(table: ScoreTable, direction: ScoreDirection) -> DirectionScores:
    fields: dict[str, Any] = {"subjects": len(table.values[ScoreKey(direction, MODEL, PSNR)])}
    for metric in (PSNR, SSIM, LESION_CONTRAST, *ENHANCEMENT, SHARPNESS, *UNCERTAINTY):
        key = ScoreKey(direction, MODEL, metric)
        if subject_values := table.get_finite_values(key):
            fields["_".join(metric)] = round(compute_sample_mean(table.get_patient_sample(key, subject_values)), 4)
    return DirectionScores(sources=list(direction.sources), target=direction.target, **fields)
