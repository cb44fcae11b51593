"""`map_subjects`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from recontrast.datasets.runner import SubjectResult, map_subjects
from recontrast.datasets.subject import Subject, UnusedFile
from recontrast.errors import OutOfMemoryError, RecontrastError

SUBJECTS = [Subject(subject_id, {}) for subject_id in "abc"]


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_attempt_count"),
    [
        (MemoryError(), "ok", 2),
        (OutOfMemoryError("allocation failed"), "ok", 2),
        (RuntimeError("std::bad_alloc"), "ok", 2),
        (RecontrastError("memory_clinic/a_t1.nii: truncated"), "failed", 1),
        (OSError("out of memory.nii: permission denied"), "failed", 1),
    ],
)
def test_map_subjects_retries_only_memory_errors(error, expected_status, expected_attempt_count):
    attempt_counts = Counter()

    def fail_first_attempt(subject):
        attempt_counts[subject.id] += 1
        if subject.id == "a" and attempt_counts["a"] == 1:
            raise error
        return SubjectResult(subject.id, "ok")

    results = map_subjects(fail_first_attempt, SUBJECTS, "Testing")
    assert [(result.id, result.status) for result in results] == [("a", expected_status), ("b", "ok"), ("c", "ok")]
    assert attempt_counts == {"a": expected_attempt_count, "b": 1, "c": 1}


def test_map_subjects_passes_payloads_to_callback_and_releases_them():
    payloads = []
    results = map_subjects(
        lambda subject: SubjectResult(subject.id, "ok", payload=subject.id),
        SUBJECTS,
        "Testing",
        on_result=lambda result: payloads.append(result.payload),
    )
    assert payloads == ["a", "b", "c"]
    assert [result.payload for result in results] == [None] * 3


def test_map_subjects_propagates_programming_errors():
    with pytest.raises(AttributeError):
        map_subjects(lambda subject: subject.unknown_attribute, SUBJECTS, "Testing")


def test_map_subjects_summarizes_unused_files_and_notes(capsys):
    subjects = [replace(SUBJECTS[0], unused=(UnusedFile(Path("dwi.nii"), "diffusion"),)), *SUBJECTS[1:]]
    notes = {"a": ["T2: moved by 1.5 mm"], "b": ["T2: moved by 12 mm"], "c": ["T1: moved by 1.5 mm"]}
    map_subjects(lambda subject: SubjectResult(subject.id, "ok", notes=notes[subject.id]), subjects, "Testing")
    assert capsys.readouterr().err.strip().splitlines() == [
        "Unused in a: dwi.nii: diffusion",
        "Note for a: T2: moved by 1.5 mm [likewise for 1 more: b]",
        "Note for c: T1: moved by 1.5 mm",
    ]
