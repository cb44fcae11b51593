"""Helpers for the tests of `io` and `datasets`."""

import numpy as np

from recontrast.datasets.discovery import discover_subjects


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def summarize_subjects(*roots):
    return {subject.id: subject.problem or " ".join(subject.files) for subject in discover_subjects(*roots)}


def assert_volumes_close(actual, expected, tolerance):
    assert np.abs(actual.reorient_like(expected).data - expected.data).max() <= tolerance
