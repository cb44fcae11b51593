"""`export`."""

import json

import nibabel as nib
import numpy as np
import pytest
from helpers import apply_rigid_transform, read_csv, write_nifti, write_subject

from recontrast import Contrast, RecontrastError, export, load, synthesize_cohort, verify


@pytest.fixture
def run_cohort(model, tmp_path):
    return lambda: synthesize_cohort(tmp_path / "cohort", tmp_path / "out", model=model, allow=["contrast"])


def test_export_ignores_failed_subject_removed_from_cohort(run_cohort, coarse_t1, tmp_path):
    files = {name: write_subject(tmp_path / "cohort", name, coarse_t1, ["t1"], seg=False) for name in ("00", "01")}
    files["01"]["t1"].write_text("broken")
    assert run_cohort()[1].error
    assert [entry.status for entry in export(tmp_path / "out", tmp_path / "first")] == ["ok", "failed"]
    files["01"]["t1"].unlink()
    run_cohort()
    assert [entry.status for entry in export(tmp_path / "out", tmp_path / "second")] == ["ok"]


@pytest.mark.parametrize(
    ("order", "extension"), [(["FLAIR", "T1w", "t1gd", "T2w"], ".nii.gz"), (["T2", "T1"], ".nrrd")]
)
def test_export_follows_dataset_json_and_preserves_provenance(run_cli, run_cohort, t1, tmp_path, order, extension):
    files = write_subject(tmp_path / "cohort", "007", t1, ["t1"])
    synthetic = run_cohort()[0].outputs
    (tmp_path / "dataset.json").write_text(
        json.dumps({"channel_names": dict(enumerate(order)), "file_ending": extension})
    )
    command = ["export", tmp_path / "out", "--nnunet", tmp_path / "dataset.json", "-o", tmp_path / "nn"]
    assert run_cli(*command).exit_code == 0
    for channel, (row, name) in enumerate(zip(read_csv(tmp_path / "nn" / "origins.csv"), order, strict=True)):
        contrast = Contrast.parse(name)
        path = tmp_path / "nn" / f"imagesTs/007_{channel:04}{extension}"
        assert (row["contrast"], tmp_path / "nn" / row["file"]) == (contrast, path)
        assert np.array_equal(load(path).data, load((files | synthetic)[contrast]).data)
        verification = verify(path)
        assert (row["origin"], bool(verification.label), verification.contrast) == (
            ("acquired", False, None) if contrast == "t1" else ("synthetic", True, contrast)
        )
    assert np.array_equal(load(tmp_path / "nn" / f"labelsTs/007{extension}").data, load(files["seg"]).data)
    assert "--overwrite" in run_cli(*command).stderr


def test_export_resamples_to_common_grid_and_rejects_stale_subject(run_cohort, scans, t1, tmp_path):
    thick_slice_scan = apply_rigid_transform(scans["flair"], shift=(4, 0, 0))
    write_nifti(
        tmp_path / "cohort/a b_flair.nii",
        thick_slice_scan.data[:, :, ::2],
        thick_slice_scan.affine @ np.diag([1, 1, 2, 1]),
    )
    files = [write_nifti(tmp_path / f"cohort/{name}_t1.nii", t1.data, t1.affine) for name in ("a b", "c")]
    run_cohort()
    write_nifti(files[1], 2 * t1.data, t1.affine)
    first, second = export(tmp_path / "out", tmp_path / "brats")
    assert [path.name[-11:] for path in first.outputs.values()] == [
        f"-{suffix}.nii.gz" for suffix in ("t1n", "t1c", "t2w", "t2f")
    ]
    assert all(np.array_equal(nib.load(path).affine, t1.affine) for path in first.outputs.values())
    assert np.corrcoef(load(first.outputs["flair"]).data.ravel(), scans["flair"].data.ravel())[0, 1] > 0.97
    assert "rerun `synth`" in second.error
    assert {row["subject"] for row in read_csv(tmp_path / "brats" / "origins.csv")} == {"a b"}
    with pytest.raises(RecontrastError, match="expected an output directory of `recontrast synth COHORT`"):
        export(tmp_path / "cohort", tmp_path / "other")


@pytest.mark.parametrize(
    ("target_labels", "scheme", "expected_values"),
    [
        ({"background": 0, "edema": 1, "non-enhancing": 2, "enhancing": 3}, "brats2021", [2, 1, 3]),
        ({"background": 0, "tumour": 1}, None, [1, 1, 1]),
        ({"background": 0, "edema": 1, "non-enhancing": 2, "enhancing": 3}, None, None),
        (None, "brats2021", [1, 2, 3]),
        (None, None, [1, 2, 4]),
    ],
)
def test_export_converts_labels(run_cli, run_cohort, coarse_t1, tmp_path, target_labels, scheme, expected_values):
    write_subject(tmp_path / "cohort", "007", coarse_t1, ["t1"], seg=False)
    labels = np.zeros(coarse_t1.shape, np.uint8)
    labels[20, 20, 20:23] = [1, 2, 4]
    write_nifti(tmp_path / "cohort/007_seg.nii", labels, coarse_t1.affine)
    run_cohort()
    (tmp_path / "model.json").write_text(json.dumps({"channel_names": {0: "T1"}, "labels": target_labels}))
    options = ["--nnunet", tmp_path / "model.json"] * bool(target_labels) + ["--labels", scheme] * bool(scheme)
    result = run_cli("export", tmp_path / "out", "-o", tmp_path / "export", *options)
    assert (result.exit_code, "scheme is unknown" in result.stderr) == (int(not expected_values), not scheme)
    if expected_values:
        path = tmp_path / "export" / ("labelsTs/007.nii.gz" if target_labels else "007/007-seg.nii.gz")
        assert load(path).data[20, 20, 20:23].tolist() == expected_values


def test_export_registers_labels_with_their_scan(model, scans, t1, tmp_path):
    labels = np.zeros(t1.shape, np.uint8)
    labels[30:40, 45:55, 40:50] = 1
    write_nifti(tmp_path / "t1.nii", t1.data, t1.affine)
    for name, data in {"t2": scans["t2"].data, "seg": labels}.items():
        write_nifti(tmp_path / f"{name}.nii", np.roll(data, 3, axis=1), t1.affine)
    (table := tmp_path / "cohort.csv").write_text("id,t1,t2,seg,seg_reference\na,t1.nii,t2.nii,seg.nii,\n")
    synthesize_cohort(table, tmp_path / "out", model=model, allow=["contrast"], reference="t1")
    assert "seg_reference" in export(tmp_path / "out", tmp_path / "brats")[0].error
    table.write_text(table.read_text().replace("seg.nii,", "seg.nii,t2"))
    assert export(tmp_path / "out", tmp_path / "brats")[0].status == "ok"
    assert np.array_equal(load(tmp_path / "brats/a/a-seg.nii.gz").data, labels)
