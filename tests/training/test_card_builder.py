"""The validation scores in a model's card."""

from recontrast import Contrast
from recontrast.datasets.subject import Subject
from recontrast.evaluation.score_table import ScoreDirection
from recontrast.training.card_builder import summarize_scores


def test_summarize_scores_averages_each_enhancement_score_over_its_subjects():
    direction = ScoreDirection((Contrast.T1,), Contrast.T1C)
    subject_scores = {
        "a": {"enhancement": {"dice": 0.25}},
        "b": {"enhancement": {"dice": 0.75}},
        "c": {"false_enhancement": {"ml": 7.0}},
    }
    [actual] = summarize_scores(
        (Subject(name, {}), direction, {"brain": {"psnr": 20, "ssim": 0.7}} | scores)
        for name, scores in subject_scores.items()
    )
    assert (actual.subjects, actual.enhancement_dice, actual.false_enhancement_ml) == (3, 0.5, 7)
