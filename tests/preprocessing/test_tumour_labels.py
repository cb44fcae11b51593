"""Registration and conversion of a subject's tumour labels."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import apply_rigid_transform, write_subject

from recontrast import Contrast, RecontrastError, load
from recontrast.datasets.subject import Subject
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.tumour_labels import load_tumour_labels


def test_load_tumour_labels_follows_scan_they_were_drawn_on(t1, tmp_path):
    files = write_subject(tmp_path, "p01", t1, ["t1", "t1c"])
    scans = {contrast: load(files[contrast]) for contrast in (Contrast.T1, Contrast.T1C)}
    registered = scans | {Contrast.T1C: apply_rigid_transform(scans[Contrast.T1C], shift=(6, 0, 0))}
    exam = Exam(registered, original_scans=scans)
    subject = Subject("p01", {}, files["seg"], labels="decathlon")
    for contrast in scans:
        labels, _ = load_tumour_labels(replace(subject, seg_reference=contrast), exam)
        assert labels.affine == pytest.approx(registered[contrast].affine)
        assert np.unique(labels.data).tolist() == [0, 1, 3]
    with pytest.raises(RecontrastError, match="seg_reference"):
        load_tumour_labels(subject, exam)
