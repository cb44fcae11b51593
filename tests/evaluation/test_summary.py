"""The verdicts and warnings of the summary table."""

import numpy as np
import pytest

from recontrast import Contrast
from recontrast.evaluation.score_table import BASELINES, MODEL, ScoreDirection, ScoreTable
from recontrast.evaluation.summary import build_summary_table

DIRECTION = ScoreDirection((Contrast.T1,), Contrast.T2)


def make_table(gains, **model_scores):
    """Return a table with one subject for each of `gains`, the model's PSNR gain over both baselines."""
    table = ScoreTable()
    for index, gain in enumerate(gains):
        model = {"brain": {"psnr": 18 + gain, "ssim": 0.6 + gain / 20}} | model_scores
        table.add(f"s{index}", DIRECTION, MODEL, model)
        for method in BASELINES:
            table.add(f"s{index}", DIRECTION, method, {"brain": {"psnr": 18, "ssim": 0.6}})
    return table


def get_verdict(table):
    return build_summary_table(table).rows[0][-1]


@pytest.mark.parametrize(
    ("gains", "expected_verdict"),
    [
        ([3, 4], "too few patients for a verdict (2; it takes 6)"),
        ([1, 2, 3, 4, 5], "too few patients for a verdict (5; it takes 6)"),
        ([1, 2, 3, 4, 5, 6], "better"),
        ([-0.1, 2, 3, 4, 5, 6], "no significant gain"),  # the interval excludes 0, but p is 0.06
        ([-1, -2, 0, 1, -3, 1], "no better than the baselines"),
    ],
)
def test_build_summary_table_requires_significant_test(gains, expected_verdict):
    assert get_verdict(make_table(gains)) == expected_verdict


def test_build_summary_table_counts_stored_patients(tmp_path):
    table = make_table(np.arange(1.0, 13))
    table.patients = {f"s{index}": f"p{index % 2}" for index in range(12)}
    table.write(tmp_path / "scores.csv")
    summary = build_summary_table(ScoreTable.read(tmp_path / "scores.csv"))
    assert summary.rows[0][-1].startswith("too few patients for a verdict (2;")
    assert "fewer than 10 patients" in summary.notes[-1]


@pytest.mark.parametrize(("coverage", "suffix"), [(0.54, "; its 90% interval covers 54%"), (0.9, "")])
def test_build_summary_table_states_poor_coverage_beside_verdict(coverage, suffix):
    assert get_verdict(make_table(range(1, 7), uncertainty={"coverage": coverage})) == f"better{suffix}"
