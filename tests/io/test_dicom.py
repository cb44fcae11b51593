"""Tests for DICOM indexing, loading, writing and redaction."""

import json
import subprocess

import dcm2niix
import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_helpers import PATIENT_IDENTIFIERS, PATIENT_TAGS, T1_TAGS, T2_TAGS, write_dicom_series
from helpers import apply_rigid_transform, read_csv, simulate_contrasts, write_nifti
from io_helpers import assert_volumes_close

from recontrast import RecontrastError, load, scan, synthesize, verify
from recontrast.datasets.discovery import discover_subjects


def test_load_dicom_with_jitter_duplicates_and_per_slice_slopes(coarse_t1, tmp_path):
    oblique = apply_rigid_transform(coarse_t1, (10, 0, 5))
    directory = write_dicom_series(tmp_path / "s", oblique, T1_TAGS, jitter=0.001, slopes=True)
    first = next(directory.iterdir())
    (directory / "copy").write_bytes(first.read_bytes())
    actual = load(directory).to_canonical()
    assert np.abs(actual.get_corners() - oblique.get_corners()).max() < 0.1
    assert np.abs(actual.data - oblique.data).max() < 0.16


def test_load_dicom_rejects_missing_or_damaged_slices(coarse_t1, tmp_path):
    with pytest.raises(RecontrastError, match="gap of 12 mm between slices, expected 3 mm"):
        load(write_dicom_series(tmp_path / "gap", coarse_t1, T1_TAGS, skip=(20, 21, 22)))
    assert "gap of 12 mm" in discover_subjects(tmp_path)[0].problem
    file = next(write_dicom_series(tmp_path / "cut", coarse_t1, T1_TAGS).iterdir())
    file.write_bytes(file.read_bytes()[:-900])
    with pytest.raises(RecontrastError, match="damaged"):
        load(file.parent)


def test_discover_subjects_splits_echoes_and_excludes_localizers(coarse_t1, tmp_path):
    t2 = simulate_contrasts(coarse_t1)["t2"]
    for volume, tags in ((coarse_t1, T2_TAGS | {"EchoTime": 14, "EchoNumbers": 1}), (t2, T2_TAGS | {"EchoNumbers": 2})):
        write_dicom_series(tmp_path, volume, tags, uid="1.2.5")
    write_dicom_series(tmp_path, coarse_t1, T1_TAGS | {"SeriesDescription": "localizer"})
    write_dicom_series(tmp_path, coarse_t1, T1_TAGS, skip=range(3, 99))
    [subject] = discover_subjects(tmp_path)
    assert list(subject.scans) == ["t2"]
    assert all(reason in str(subject.unused) for reason in ("proton density", "a localiser", "too few slices"))
    assert_volumes_close(load(subject.scans["t2"]), t2, 0.06)
    with pytest.raises(RecontrastError, match="expected 1 DICOM series, got 3"):
        load(tmp_path)


def test_scan_does_not_read_pixel_data(coarse_t1, tmp_path):
    for file in write_dicom_series(tmp_path, coarse_t1, T1_TAGS).iterdir():
        file.write_bytes(file.read_bytes()[:-4000])
    assert list(scan(tmp_path)[0].scans) == ["t1"]


def test_commands_do_not_output_patient_identifiers(run_cli, model, coarse_t1, tmp_path):
    root = tmp_path / "export"
    scans = simulate_contrasts(coarse_t1)
    write_dicom_series(root / "MUELLER_A" / "1", coarse_t1, T1_TAGS | {"SeriesDescription": "T1 Müller 03.04.1961"})
    write_dicom_series(root / "03.04.1961" / "2", scans["t2"], T2_TAGS)
    write_dicom_series(root / "MUELLER_A" / "3", coarse_t1, T1_TAGS, study="2", skip=(20,))
    write_dicom_series(root / "other" / "4", coarse_t1, T1_TAGS | {"PatientID": "2", "PatientName": "X"}, study="3")
    output_directory = tmp_path / "out"
    model_options = ["--model", model.path, "--allow", "contrast"]
    results = [
        run_cli("scan", root, "-o", output_directory / "cohort.csv"),
        run_cli(
            "synth",
            output_directory / "cohort.csv",
            "-o",
            output_directory / "synth",
            "--report",
            "--json",
            *model_options,
        ),
        run_cli("synth", "--t1", root / "MUELLER_A" / "1", "-o", output_directory / "one", *model_options),
        run_cli("export", output_directory / "synth", "-o", output_directory / "brats", "--json"),
        run_cli("validate", root, "-o", output_directory / "validation", *model_options),
    ]
    assert [result.exit_code for result in results] == [0, 1, 0, 1, 1]
    first, second, third = sorted(
        (row["id"] for row in read_csv(output_directory / "cohort.csv")),
        key=lambda subject_id: subject_id in results[2].stdout,
    )[::-1]
    assert (
        sum(subject_id.split("_")[0] == first.split("_")[0] for subject_id in (second, third)) == 1
    )  # a patient's two studies
    texts = [result.stdout + result.stderr for result in results] + [str(path) for path in output_directory.rglob("*")]
    texts += [
        path.read_text(encoding="utf-8")
        for path in output_directory.rglob("*")
        if path.suffix in (".csv", ".json", ".html") and "pictures" not in path.parts
    ]
    for text in texts:
        text_without_images = "".join(part.partition('"')[2] for part in f'"{text}'.split("base64,")).lower()
        assert not [identifier for identifier in PATIENT_IDENTIFIERS if identifier in text_without_images]


def test_write_series_creates_watermarked_derived_series_in_source_study(run_cli, model, t1, tmp_path):
    source = write_dicom_series(tmp_path / "t1", apply_rigid_transform(t1, (12, 0, -4)), T1_TAGS)
    result = run_cli(
        "synth",
        "--t1",
        source,
        "--to",
        "t2",
        "--format",
        "dicom",
        "--model",
        model.path,
        "-o",
        tmp_path / "out",
        "--json",
    )
    directory = json.loads(result.stdout)["subjects"][0]["outputs"]["t2"]
    images = [pydicom.dcmread(file) for file in sorted((tmp_path / directory).iterdir())]
    original = pydicom.dcmread(next(source.iterdir()))
    assert len({image.SOPInstanceUID for image in images}) == len(images) == t1.shape[2]
    for image in images:
        assert all(image[name] == original[name] for name in (*PATIENT_TAGS, "StudyInstanceUID", "FrameOfReferenceUID"))
        assert image.SeriesInstanceUID == images[0].SeriesInstanceUID != original.SeriesInstanceUID
        assert image.SyntheticData == "YES"
        assert image.ImageType[0] == "DERIVED"
        assert "synthetic" in image.SeriesDescription
    subprocess.run([dcm2niix.bin, "-f", "back", "-o", tmp_path, directory], check=True, capture_output=True)
    converted = load(tmp_path / "back.nii")
    assert_volumes_close(converted, synthesize(t1=source, to="t2", model=model)["t2"], 0.51)
    assert (verify(converted).mark, verify(directory).label.split(";")[0]) == ("decoded", "SYNTHETIC T2 from T1")
    assert [
        (list(subject.scans), list(subject.synthetic)) for subject in discover_subjects(tmp_path / "t1", directory)
    ] == [(["t1"], ["t2"])]


def test_load_enhanced_dicom_applies_frame_positions_and_slopes(shared_directory):
    file = shared_directory / "data/wild/dicom_enhanced_philips_anat.dcm"
    volume = load(file)
    original = pydicom.dcmread(file)
    frame = original.PerFrameFunctionalGroupsSequence[5]
    row, column = np.unravel_index(original.pixel_array[5].argmax(), (256, 256))
    row_direction, column_direction = np.reshape(frame.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    position = (
        np.array(frame.PlanePositionSequence[0].ImagePositionPatient) + column * row_direction + row * column_direction
    ) * [-1, -1, 1]
    index = np.rint(nib.affines.apply_affine(np.linalg.inv(volume.affine), position)).astype(int)
    assert volume.data[*index] / volume.data.sum() == pytest.approx(
        original.pixel_array[5].max() / original.pixel_array.sum(), rel=1e-4
    )


def test_discover_subjects_without_clinical_extra_reports_install_hint(no_extras, coarse_t1, tmp_path):
    write_dicom_series(tmp_path / "d", coarse_t1, T1_TAGS)
    write_nifti(tmp_path / "a_t1.nii", coarse_t1.data, coarse_t1.affine)
    assert [(subject.id, '".[clinical]"' in subject.problem) for subject in discover_subjects(tmp_path)] == [
        ("DICOM files", True),
        ("a", False),
    ]
    with pytest.raises(RecontrastError, match=r"\[clinical\]"):
        load(tmp_path / "d")
