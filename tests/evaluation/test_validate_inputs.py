"""`validate`: label schemes, patient selection, and the protection of inputs and of directory names."""

import json
import shlex
import sys

import numpy as np
import pytest
from helpers import read_csv, write_nifti, write_subject

from recontrast import RecontrastError, load, validate

# Copies the labels in argument 1 into the directory in argument 2, with a dataset.json if there is an argument 4.
SEGMENTER = """
import os, shutil, sys
os.mkdir(sys.argv[2])
shutil.copy(sys.argv[1], sys.argv[2])
for text in sys.argv[4:]:
    open(os.path.join(sys.argv[2], "dataset.json"), "w").write(text)
"""
NNUNET_DATASET = json.dumps({"labels": {"background": 0, "edema": 1, "nonenhancing": 2, "enhancing": 3}})


@pytest.fixture(scope="module")
def cohort(tmp_path_factory, t1):
    """Write a BraTS 2023 subject, a prediction of its T2, and its labels in the Decathlon's values."""
    root = tmp_path_factory.mktemp("labelled")
    files = write_subject(root / "cohort", "BraTS-GLI-00001-000", t1, ["t1", "t2"])
    labels = load(files["seg"]).data.astype(np.uint8)
    labels[23:27, 48:52, 43:45] = 1
    write_nifti(files["seg"], labels, t1.affine)
    write_nifti(root / "decathlon.nii", np.uint8([0, 2, 1, 3])[labels], t1.affine)
    write_nifti(root / "predictions" / files["t2"].name, load(files["t2"]).data ** 1.1, t1.affine)
    return root, files


@pytest.mark.parametrize(
    ("extra_arguments", "segmenter_labels", "expected_regions"),
    [
        ([], None, ["whole"]),
        ([], "decathlon", ["whole", "core", "enhancing"]),
        ([NNUNET_DATASET], None, ["whole", "core", "enhancing"]),
    ],
    ids=["unknown", "option", "dataset.json"],
)
def test_validate_converts_segmenter_labels(cohort, tmp_path, extra_arguments, segmenter_labels, expected_regions):
    root, _ = cohort
    arguments = [sys.executable, "-c", SEGMENTER, str(root / "decathlon.nii"), "{out}", "{t2}", *extra_arguments]
    validation = validate(
        root / "cohort",
        tmp_path,
        predictions=root / "predictions",
        segmenter=shlex.join(arguments),
        segmenter_labels=segmenter_labels,
    )
    dice_scores = {row["metric"]: float(row["value"]) for row in read_csv(validation.scores) if "dice" in row["metric"]}
    assert dice_scores == {f"dice_{region}": 1 for region in expected_regions}
    assert ("set --segmenter-labels" in validation.summary) == (expected_regions == ["whole"])


def test_validate_selects_patients_and_warns_of_unknown_scheme(run_cli, t1, tmp_path):
    for name in ("a", "b"):
        files = write_subject(tmp_path / "cohort", name, t1, ["t1c"])
        write_nifti(tmp_path / "predictions" / files["t1c"].name, t1.data, t1.affine)
    options = ["--predictions", tmp_path / "predictions", "--participant-label", "b"]
    result = run_cli("validate", tmp_path / "cohort", "-o", tmp_path / "out", *options)
    assert "For 1 of the subjects, only the whole tumour is used" in result.stdout
    rows = read_csv(tmp_path / "out" / "scores.csv")
    assert {(row["subject"], row["flags"]) for row in rows} == {("b", "unknown_labels")}
    assert not [row for row in rows if "enhancement" in row["protocol"]]


def test_validate_writes_no_directory_names(cohort, model, tmp_path):
    _, files = cohort
    (directory := tmp_path / "Mac Surname_19611224").mkdir()
    (directory / "t1.nii").write_text("damaged")
    rows = [
        "id,t1,t2",
        f"valid,{files['t1']},{files['t2']}",
        f"damaged,{directory.name}/t1.nii,{files['t2']}",
        f"missing,{directory}/absent.nii,{files['t2']}",
        f"dicom,{directory.name},{files['t2']}",
    ]
    (tmp_path / "cohort.csv").write_text("\n".join(rows))
    program = "import sys; exit('cannot read ' + sys.argv[1])"
    segmenter = shlex.join([sys.executable, "-c", program, str(directory / "weights.pt"), "{t1}", "{out}"])
    validation = validate(tmp_path / "cohort.csv", tmp_path / "out", model=model, segmenter=segmenter)
    assert all(directory.name in validation.failed[name] for name in ("valid", "damaged", "missing", "dicom"))
    for file_name in ("report.html", "protocol.json"):
        text = (tmp_path / "out" / file_name).read_text()
        assert "t1.nii" in text
        assert not [name for name in ("Mac ", "Surname", tmp_path.name) if name in text]


def test_validate_keeps_existing_report(cohort, tmp_path):
    (tmp_path / "report.html").write_text("another report")
    with pytest.raises(RecontrastError, match=r"report\.html already exists"):
        validate(cohort[0] / "cohort", tmp_path)
    assert (tmp_path / "report.html").read_text() == "another report"


def test_validate_never_replaces_cohort_table(cohort, tmp_path):
    table = "id,t1,t2\na,{t1},{t2}\n".format(**cohort[1])
    (tmp_path / "scores.csv").write_text(table)
    with pytest.raises(RecontrastError, match="is an input"):
        validate(tmp_path / "scores.csv", tmp_path, overwrite=True)
    assert (tmp_path / "scores.csv").read_text() == table
