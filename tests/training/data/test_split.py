"""Tests of the patient-level cohort split."""

from dataclasses import replace

import pytest
from training_helpers import make_cached_subject

from recontrast import RecontrastError
from recontrast.datasets.subject import Subject
from recontrast.training import Options
from recontrast.training.data.split import split_cohort, split_validation, subsample_patients
from recontrast.training.recipe import load_recipe

DEFAULT_RECIPE = load_recipe("dual-cyclegan")


def test_split_cohort_groups_sessions_and_duplicates_by_patient():
    for salt in range(20):
        cohort = [make_cached_subject(f"sub-{salt}p{patient}_ses-1") for patient in range(10)]
        cohort += [make_cached_subject(entry.id[:-1] + "2", acquired=(0, 0, 1, 0)) for entry in cohort]
        cohort += [
            make_cached_subject(f"copy{entry.id}", acquired=(1, 0, 0, 0), copy_of=entry.id) for entry in cohort[:10]
        ]
        split = split_cohort(cohort, None, DEFAULT_RECIPE)
        [held_out] = split.validation
        assert (len(split.training), len(split.paired)) == (27, 9)
        assert not any(held_out.id[:-1] in entry.id for entry in split.training)
        assert "5 more subjects are copies" in split.notes[0]
    assert split_validation(cohort[:1], cohort[:1]) == (cohort[:1], [])


def test_split_validation_groups_by_patient_column():
    names = ("a1", "b1", "c2", "d2")
    cohort = [replace(make_cached_subject(name), subject=Subject(name, {}, patient=name[1])) for name in names]
    sides = [[entry.id for entry in side] for side in split_validation(cohort, cohort)]
    assert sorted(sides) == [["a1", "b1"], ["c2", "d2"]]


def test_split_validation_never_holds_out_pretraining_patients():
    cohort = [make_cached_subject(name) for name in "abcdef"]
    for unseen_subject in cohort:
        pretraining_fingerprints = {entry.fingerprints["t2"] for entry in cohort if entry is not unseen_subject}
        assert [entry.id for entry in split_validation(cohort, cohort, pretraining_fingerprints)[1]] == [
            unseen_subject.id
        ]


def test_subsample_patients_returns_nested_patient_subsets():
    cohort = [make_cached_subject(f"sub-{patient}_ses-{visit}") for patient in range(20) for visit in (1, 2)]
    selected_ids = [{entry.id for entry in subsample_patients(cohort, fraction)} for fraction in (0, 0.001, 0.25, 1)]
    assert list(map(len, selected_ids)) == [0, 2, 10, 40]
    assert selected_ids[1] < selected_ids[2]


@pytest.mark.parametrize(
    ("direction_options", "expected_message"),
    [({"targets": "flair"}, "no subject has a FLAIR"), ({"sources": "t1,t2"}, r"the cohort has only T1\+T2")],
)
def test_split_cohort_rejects_direction_with_missing_contrasts(direction_options, expected_message):
    with pytest.raises(RecontrastError, match=expected_message):
        split_cohort(
            [make_cached_subject(name, acquired=(1, 0, 1, 0)) for name in "ab"],
            None,
            Options(**direction_options).resolve_recipe(None),
        )
