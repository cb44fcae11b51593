"""Enhancement Dice and false enhancement."""

import numpy as np
import pytest

from recontrast.metrics.segmentation import compute_enhancement_scores


def score_profile(bright_indices, enhancing_range, voxel_volume_ml, intensity=3):
    """Score a T1c that varies along axis 0 only. The tumour spans the indices 10 to 29, and a plane has 4 voxels."""
    t1c, tumour, enhancing = np.zeros((3, 1000, 2, 2), np.float32)
    t1c += 1
    t1c[bright_indices] = intensity
    tumour[10:30] = 1
    enhancing[enhancing_range] = 1
    return compute_enhancement_scores(500 * t1c, t1c > 0, tumour > 0, enhancing > 0, voxel_volume_ml)


def test_enhancement_dice_counts_bright_voxels_within_2_voxels_of_tumour():
    scores = score_profile([7, 8, 12, 13, 31, 32, 500], np.s_[12:16], 0.1)
    assert scores == {"enhancement": {"dice": pytest.approx(2 * 2 / (4 + 4))}}


@pytest.mark.parametrize(("intensity", "expected_dice"), [(1.29, 0), (1.31, 1)])
def test_enhancement_dice_thresholds_at_1_3_times_brain_mean(intensity, expected_dice):
    assert score_profile(np.s_[12:16], np.s_[12:16], 0.1, intensity)["enhancement"]["dice"] == expected_dice


@pytest.mark.parametrize(("enhancing_range", "expected_ml"), [(np.s_[12:16], 0.5), (np.s_[:0], 1.0)])
def test_false_enhancement_counts_tumour_beyond_3_voxels_of_enhancing_label(enhancing_range, expected_ml):
    scores = score_profile([9, 12, 18, 19, 29, 30], enhancing_range, 1 / 16)  # the label is at most 1 ml
    assert scores == {"false_enhancement": {"ml": expected_ml}}
