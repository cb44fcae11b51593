"""Tests for reading and writing the cohort manifest."""

import os
import re

import pytest
from helpers import read_csv
from io_helpers import create_empty_files, summarize_subjects

from recontrast import Contrast, RecontrastError, scan
from recontrast.datasets.discovery import discover_subjects
from recontrast.datasets.manifest import subject_from_cells, subject_to_cells
from recontrast.errors import UsageError
from recontrast.io.location import Locator


@pytest.fixture
def manifest_path(run_cli, tmp_path):
    create_empty_files(
        tmp_path / "data", "007_t1.nii", "007_t2.nii", "=Zoë, 2_flair.nii", "c_t1.nii", "c_T1w.nii", "c_t2.nii"
    )
    result = run_cli("scan", tmp_path / "data", "-o", tmp_path / "cohort.csv")
    assert re.search(r"1  .* c:", result.stderr)
    return tmp_path / "cohort.csv"


def test_read_manifest_resolves_ambiguity_after_edit(run_cli, manifest_path, tmp_path):
    assert re.match(
        "2 scans could be its T1: c_T1w.nii .* or c_t1.nii .*recontrast scan",
        summarize_subjects(tmp_path / "data")["c"],
    )
    assert [row["id"] for row in read_csv(manifest_path)] == ["007", "'=Zoë, 2", "c"]
    assert summarize_subjects(manifest_path)["c"].endswith("line 4: several candidates for the T1; keep one")
    manifest_path.write_text(
        manifest_path.read_text(encoding="utf-8").replace("data/c_T1w.nii | ", ""), encoding="utf-8"
    )
    assert summarize_subjects(manifest_path) == {"007": "t1 t2", "=Zoë, 2": "flair", "c": "t1 t2"}
    assert discover_subjects(manifest_path)[2].scans[Contrast.T1].samefile(tmp_path / "data" / "c_t1.nii")
    assert "--overwrite" in run_cli("scan", tmp_path / "data", "-o", manifest_path).stderr


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: re.sub(r",(?! 2)", ";", text),
        lambda text: "Our cohort\n\n" + text.replace("\n", "\n,,,,,,,,\n"),
        lambda text: text.replace("id,t1,t1c,t2,flair", "Subject ID,T1w,T1 Gd, T2 ,FLAIR"),
        lambda text: text.replace("007,", "7,").replace("data/", "data\\"),
        lambda text: text.replace(".nii,,", ".nii,n/a,") + "Total: 3\n",
    ],
    ids=["semicolons", "title", "header", "excel", "placeholders"],
)
def test_read_manifest_accepts_spreadsheet_variants(manifest_path, resave):
    expected = [(subject.id, subject.scans) for subject in discover_subjects(manifest_path)]
    manifest_path.write_text(resave(manifest_path.read_text(encoding="utf-8-sig")), encoding="utf-8-sig")
    assert [(subject.id, subject.scans) for subject in discover_subjects(manifest_path)] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,t1,flar\na,a.nii,b.nii", "line 2: the column 'flar' contains a scan"),
        ("id,t1\na,a.nii\na,b.nii", "line 3: duplicate id 'a' .first in line 2"),
        ("id,t1\n,a.nii", "line 2: the id cell is empty"),
        ("id,t1,T1w\na,a.nii,b.nii", "two columns are for the T1"),
        ("id,age\na,3", "at least one of the columns t1"),
        ("id,t1,version\na,a.nii,3", "newer recontrast"),
        ("id,t1\n", "no subject"),
    ],
)
def test_read_manifest_rejects_invalid_table(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(RecontrastError, match=cause):
        discover_subjects(tmp_path / "t.csv")


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids | and ? in file names")
def test_read_manifest_accepts_marker_characters_in_file_names(tmp_path):
    create_empty_files(tmp_path, "a | b_t1.nii", "a | b_adc (1).nii", "?c|d_t2.nii")
    scan(tmp_path, output=tmp_path / "cohort.csv")
    assert summarize_subjects(tmp_path / "cohort.csv") == {"?c|d": "t2", "a | b": "t1"}
    assert [file.location.name for file in discover_subjects(tmp_path / "cohort.csv")[1].unused] == [
        "a | b_adc (1).nii"
    ]


def test_read_manifest_reads_patient_session_and_label_columns(tmp_path):
    (table := tmp_path / "t.csv").write_text(
        "id,Patient,session,t1,t1c,seg,labels,Seg reference\n"
        "a,P4,,a.nii,b.nii,s.nii,task/dataset.json,T1ce\n"
        "b,P4,,c.nii,,s.nii,brats2024,\n"
        "007_ses-01,7,1,d.nii,,,,\n"
    )
    subjects = discover_subjects(table)
    assert [(subject.bids_prefix, subject.labels, subject.seg_reference) for subject in subjects] == [
        ("sub-P4_ses-a", str(tmp_path / "task" / "dataset.json"), "t1c"),
        ("sub-P4_ses-b", "brats2024", None),
        ("sub-007_ses-01", None, None),
    ]
    for subject in subjects:
        assert subject_from_cells(subject.id, subject_to_cells(subject, tmp_path), tmp_path, Locator(), "") == subject


def test_read_manifest_ignores_user_columns_in_version_1(tmp_path):
    (tmp_path / "t.csv").write_text("id,t1,patient,version\na,a.nii,Anna,1\n")
    assert discover_subjects(tmp_path / "t.csv")[0].bids_prefix == "sub-a"


def test_read_manifest_omits_unused_file_that_user_assigned(tmp_path):
    (tmp_path / "t.csv").write_text('id,t1,t2,unused\na,a.nii,x.nii,"x.nii (inconclusive, may be T2+FLAIR)"\n')
    assert discover_subjects(tmp_path / "t.csv")[0].unused == ()


@pytest.mark.parametrize("name", ["a_t1.nii", "participants.tsv"])
def test_scan_does_not_overwrite_input(tmp_path, name):
    create_empty_files(tmp_path, "a_t1.nii", "participants.tsv")
    with pytest.raises(UsageError, match="is an input"):
        scan(tmp_path, output=tmp_path / name, overwrite=True)
