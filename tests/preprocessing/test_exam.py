"""Labels follow the registration of the scan that they were drawn on."""

import numpy as np
import pytest
from helpers import apply_rigid_transform, subsample_volume

from recontrast import Contrast, RecontrastError
from recontrast.preprocessing.exam import Exam


def build_exam(t1, shift_mm):
    """Return an exam in which a T1c on the grid of `t1` was registered by `shift_mm` along the first axis."""
    registered = {Contrast.T1: t1, Contrast.T1C: apply_rigid_transform(t1, shift=(shift_mm, 0, 0))}
    return Exam(registered, original_scans=dict.fromkeys(registered, t1))


@pytest.mark.parametrize("drawn_on", [Contrast.T1, Contrast.T1C])
def test_transform_labels_follows_named_scan(t1, drawn_on):
    exam = build_exam(t1, 6)
    assert exam.transform_labels(t1, drawn_on).has_same_grid(exam.scans[drawn_on])


@pytest.mark.parametrize("drawn_on", [None, Contrast.FLAIR])
@pytest.mark.parametrize("stride", [1, 2])
def test_transform_labels_rejects_unknown_scan_only_after_large_motion(t1, drawn_on, stride):
    labels = subsample_volume(t1, stride)
    assert build_exam(t1, 1).transform_labels(labels, drawn_on).has_same_grid(labels)
    with pytest.raises(RecontrastError, match=r"T1c was displaced from the T1 by up to 6\.0 mm.*seg_reference"):
        build_exam(t1, 6).transform_labels(labels, drawn_on)


def test_transform_labels_accepts_empty_labels_after_large_motion(t1):
    assert build_exam(t1, 6).transform_labels(t1.with_data(np.zeros(t1.shape)), None).has_same_grid(t1)


def test_transform_labels_follows_only_scan_on_their_grid(t1, coarse_t1):
    registered = apply_rigid_transform(coarse_t1, shift=(0, 6, 0))
    exam = Exam({Contrast.T1: t1, Contrast.T2: registered}, original_scans={Contrast.T1: t1, Contrast.T2: coarse_t1})
    assert exam.transform_labels(coarse_t1, None).has_same_grid(registered)
