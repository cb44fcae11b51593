"""Tests of the cache of preprocessed subjects."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import write_subject

from recontrast import Contrast, RecontrastError
from recontrast.datasets.subject import Subject
from recontrast.training.data.cache import CORE, ENHANCING, HEALTHY, UNDIVIDED, WHOLE, build_cache


@pytest.fixture
def subject(t1, tmp_path):
    """Write a subject with a T1, and labels with 3 inside 2."""
    files = write_subject(tmp_path, "p01", t1, ["t1"])
    return Subject("p01", {Contrast.T1: files["t1"]}, files["seg"])


def test_build_cache_encodes_regions_by_label_scheme(subject, tmp_path):
    expected_codes = {"brats2023": {WHOLE, ENHANCING}, "brats2015": {WHOLE, CORE}, None: {UNDIVIDED}}
    for labels, expected in expected_codes.items():
        [entry] = build_cache([replace(subject, labels=labels)], tmp_path / "cache", (), lambda: None)
        assert set(np.unique(entry.load_regions())) == {HEALTHY, *expected}
        assert ("only the whole tumour" in entry.label_warning) == (labels is None)


def test_build_cache_reports_all_invalid_subjects(subject, tmp_path):
    (tmp_path / "damaged.nii").write_text("damaged")
    subjects = [
        Subject("damaged", {Contrast.T1: tmp_path / "damaged.nii"}),
        subject,
        Subject("ambiguous", {}, problem="several candidates"),
        Subject("missing", {Contrast.T1: tmp_path / "missing.nii"}),
        replace(subject, id="mislabelled", labels="brats2021"),
    ]
    with pytest.raises(RecontrastError, match="invalid subjects, 4 of 5") as error:
        build_cache(subjects, tmp_path / "cache", (), lambda: None, start_index=2)
    entries = [line.partition(":")[0] for line in str(error.value).splitlines()[1:]]
    assert entries == ["(1) damaged", "(2) ambiguous", "(3) missing", "(4) mislabelled"]
    assert len(list((tmp_path / "cache").glob("*.regions.npy"))) == 1
