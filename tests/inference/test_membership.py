"""Tests that cohort runs and exports lose no data, reuse no stale output and follow the current cohort."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from helpers import STORED_DIRECTORY, read_csv, write_nifti, write_subject

from recontrast import Contrast, RecontrastError, export, load, synthesize, synthesize_cohort
from recontrast.datasets.discovery import discover_subjects
from recontrast.datasets.subject import UnusedFile
from recontrast.inference import cohort
from recontrast.inference.run_state import get_size_bytes, read_subject_states
from recontrast.io.location import compute_file_fingerprint
from recontrast.utils.hashing import compute_digest


@pytest.fixture
def write_t1(coarse_t1, tmp_path):
    """Return a function that writes a T1 whose content depends on `scale`, with a constant size and time."""

    def write_scan(name, scale=1):
        path = write_nifti(tmp_path / name, scale * coarse_t1.data, coarse_t1.affine)
        os.utime(path, (1.7e9, 1.7e9))
        return path

    return write_scan


@pytest.fixture
def run_cohort(model, tmp_path):
    defaults = {"model": model, "allow": ["contrast"], "to": "t2", "mark": False}
    return lambda name, **options: synthesize_cohort(tmp_path / name, tmp_path / "out", **defaults | options)


@pytest.fixture
def run_export(tmp_path):
    """Return a function that exports T1 and T2 to `tmp_path/nn`, and returns each subject's status."""
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {0: "T1", 1: "T2"}}))

    def export_cohort(**options):
        results = export(tmp_path / "out", tmp_path / "nn", nnunet=tmp_path / "dataset.json", **options)
        return {result.id: result.status for result in results}

    return export_cohort


def list_exported_ids(directory):
    """Return the exported subjects, after checking that the origins table lists exactly the exported scans."""
    rows = read_csv(directory / "origins.csv")
    assert sorted(directory / row["file"] for row in rows) == sorted(directory.glob("imagesTs/*"))
    return sorted({row["subject"] for row in rows})


def test_synthesize_cohort_compares_inputs_by_content(write_t1, run_cohort, tmp_path):
    paths = [write_t1("old/a.nii"), write_t1("copy/a.nii"), write_t1("new/a.nii", 2)]
    os.utime(paths[1], (1, 1))
    reused = []
    for path in paths:
        (tmp_path / "cohort.csv").write_text(f"id,t1\np1,{path}\n")
        [result] = run_cohort("cohort.csv")
        reused.append((result.status, result.reused))
    assert reused == [("ok", False), ("ok", True), ("ok", False)]


def test_synthesize_cohort_rejects_second_cohort_with_same_ids(write_t1, run_cohort, run_export, tmp_path):
    write_t1("site_a/001_t1.nii")
    write_t1("site_b/001_t1.nii", 2)
    output_path = run_cohort("site_a", report=True)[0].outputs["t2"]
    mtime_ns = output_path.stat().st_mtime_ns
    assert "from another cohort" in run_cohort("site_b")[0].error
    with pytest.raises(RecontrastError, match=r"report\.html already exists"):
        run_cohort("site_b", report=True)
    assert run_export() == {"001": "ok"}
    (tmp_path / "site_a").rename(tmp_path / "moved")
    assert run_cohort("moved")[0].reused
    assert output_path.stat().st_mtime_ns == mtime_ns
    assert run_cohort("site_b", report=True, overwrite=True)[0].status == "ok"
    assert output_path.stat().st_mtime_ns != mtime_ns


def test_synthesize_cohort_replaces_only_own_report_and_omits_directories(run_cohort, tmp_path):
    (path := tmp_path / "Anna Surname_19611224/p1_t1.nii").parent.mkdir()
    path.write_text("damaged")
    (tmp_path / "cohort.csv").write_text(f"id,t1\np1,{path}\np2,{path.parent}/missing/\n")
    for _ in range(2):
        assert "Surname" in run_cohort("cohort.csv", report=True)[0].error
    report = (report_path := tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "p1_t1.nii" in report
    assert not [name for name in ("Anna", "Surname", tmp_path.name) if name in report]
    report_path.write_text("user data")
    with pytest.raises(RecontrastError, match="--overwrite"):
        run_cohort("cohort.csv", report=True)
    assert report_path.read_text() == "user data"


def test_synthesize_cohort_does_not_synthesize_possibly_acquired_contrast(write_t1, run_cohort, monkeypatch, tmp_path):
    write_t1("cohort/p1_t1.nii")
    output_path = run_cohort("cohort")[0].outputs["t2"]
    [subject] = discover_subjects(tmp_path / "cohort")
    unused = (UnusedFile(tmp_path / "scan.nii", "damaged", frozenset([Contrast.T1, Contrast.T2])),)
    monkeypatch.setattr(cohort, "discover_subjects", lambda path: [replace(subject, unused=unused)])
    assert "scan.nii: it may be the acquired T2, but it is unused (damaged)" in run_cohort("cohort")[0].error
    [result] = run_cohort("cohort", to="flair")
    assert (list(result.outputs), result.to_dict()["unused"][0]["reason"]) == (["flair"], "damaged")
    assert not output_path.exists()


def test_synth_never_replaces_input(write_t1, run_cohort, run_cli, model, tmp_path):
    path = write_t1("out/sub-p2/anat/sub-p2_desc-synth_T2w.nii.gz")
    expected = path.read_bytes()
    (tmp_path / "cohort.csv").write_text(f"id,t1\np1,{path}\np2,{write_t1('b.nii', 2)}\n")
    assert "is an input" in run_cohort("cohort.csv", overwrite=True, participant_labels=["p2"])[0].error
    options = ["--id", "p2", "--to", "t2", "--model", model.path, "--allow", "contrast", "--overwrite"]
    assert "is an input" in run_cli("synth", "--t1", path, "-o", path.parent, *options).stderr
    with pytest.raises(RecontrastError, match="is an input"):
        synthesize(t1=path, to="t2", model=model, allow=["contrast"]).save(path.parent, "p2", overwrite=True)
    assert path.read_bytes() == expected


def test_export_never_replaces_input(write_t1, run_cohort, tmp_path):
    expected = (path := write_t1("cohort/p1/p1-t1n.nii.gz")).read_bytes()
    run_cohort("cohort", to=None)
    (tmp_path / "link").symlink_to(tmp_path / "cohort")
    assert "is an input" in export(tmp_path / "out", tmp_path / "link", overwrite=True)[0].error
    assert [file for file in (tmp_path / "cohort").rglob("*") if file.is_file()] == [path]
    assert path.read_bytes() == expected


def test_export_resumes_and_follows_current_cohort(write_t1, run_cohort, run_export, tmp_path):
    rows = [f"p{number},{write_t1(f'cohort/p{number}_t1.nii', number)}\n" for number in (1, 2, 3)]
    run_cohort("cohort")
    run_export()
    for name in ("origins.csv", "imagesTs/p2_0001.nii.gz", "imagesTs/p3_0000.nii.gz"):  # as after a kill
        (tmp_path / "nn" / name).unlink()
    (tmp_path / "nn/imagesTs/.0123abcd.p3_0000.nii.gz").touch()
    assert set(run_export().values()) == {"ok"}
    assert list_exported_ids(tmp_path / "nn") == ["p1", "p2", "p3"]
    (tmp_path / "cohort.csv").write_text("".join(["id,t1\n", *rows[:2]]))
    run_cohort("cohort.csv")
    assert list(run_export(overwrite=True)) == list_exported_ids(tmp_path / "nn") == ["p1", "p2"]
    (tmp_path / "cohort.csv").write_text("".join(["id,t1\n", *rows[:1]]))
    assert list(run_export(overwrite=True)) == list_exported_ids(tmp_path / "nn") == ["p1"]
    assert len(list(tmp_path.glob("out/sub-*/anat/*.nii.gz"))) == 3


def test_export_reports_subjects_of_missing_shard(write_t1, run_cohort, run_export):
    for number in (1, 2, 3):
        write_t1(f"cohort/p{number}_t1.nii", number)
    completed_ids = [result.id for result in run_cohort("cohort", shard="1/2")]
    assert 0 < len(completed_ids) < 3
    assert run_export() == {name: "ok" if name in completed_ids else "failed" for name in ("p1", "p2", "p3")}


def test_participant_label_selects_sessions(write_t1, run_cli, run_export, model, tmp_path):
    rows = [("a", "P04", "baseline"), ("b", "P04", "followup"), ("c", "P05", "")]
    lines = [",".join([*row, str(write_t1(f"{row[0]}.nii", scale))]) for scale, row in enumerate(rows, 1)]
    (tmp_path / "cohort.csv").write_text("\n".join(["id,patient,session,t1", *lines]))
    command = ["synth", tmp_path / "cohort.csv", "-o", tmp_path / "out", "--model", model.path, "--allow", "contrast"]
    assert run_cli(*command, "--to", "t2", "--participant-label", "sub-P04").exit_code == 0
    assert sorted(tmp_path.glob("out/**/*.nii.gz")) == [
        tmp_path / f"out/sub-P04/ses-{session}/anat/sub-P04_ses-{session}_desc-synth_T2w.nii.gz"
        for session in ("baseline", "followup")
    ]
    assert run_cli(*command, "--to", "t2", "--participant-label", "P05").exit_code == 0
    assert run_export(participant_labels=["P05"]) == {"c": "ok"}
    assert run_export(participant_labels=["P04"]) == {"a": "ok", "b": "ok"}
    assert list_exported_ids(tmp_path / "nn") == ["a", "b", "c"]


def test_version_1_run_exports_and_resumes(run_cohort, coarse_t1, tmp_path):
    files = write_subject(tmp_path / "cohort", "007", coarse_t1, ["t1", "t2"])
    record = json.loads((STORED_DIRECTORY / "record-1.json").read_text())
    run_cohort("cohort", to=None)
    record["inputs"] = compute_digest([(kind, compute_file_fingerprint(files[kind])) for kind in ("t1", "t2")])
    record["sizes"] = {name: get_size_bytes(tmp_path / "out" / name) for name in record["sizes"]}
    (tmp_path / "out/.recontrast/subjects/sub-007.json").write_text(json.dumps(record))
    [result] = export(tmp_path / "out", tmp_path / "brats")
    assert np.array_equal(load(result.outputs["flair"]).data, load(tmp_path / "out" / record["outputs"]["flair"]).data)
    [result] = run_cohort("cohort", to=None)
    assert (result.status, result.reused, next(read_subject_states(tmp_path / "out")).version) == ("ok", False, 2)


def test_synth_treats_scan_with_own_watermark_as_synthetic(run_cohort, model, t1, tmp_path):
    t2 = synthesize(t1=t1, to="t2", model=model, key="secret")["t2"]
    write_nifti(tmp_path / "cohort/a_t1.nii", t1.data, t1.affine)
    path = write_nifti(tmp_path / "cohort/a_t2.nii", t2.data, t2.affine)
    with pytest.raises(RecontrastError, match="it is synthetic"):
        synthesize(t2=path, to="flair", model=model, key="secret")
    assert "T2: it is synthetic, and was treated as missing" in run_cohort("cohort", key="secret", mark=True)[0].notes
