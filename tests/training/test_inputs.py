"""`train`: patient selection, label schemes, invalid subjects, and the protection of inputs."""

import shutil

import pytest

from recontrast import RecontrastError
from recontrast.training import Options, train


def test_find_subject_groups_selects_patients_and_label_scheme(workspace):
    options = Options(val=workspace / "val", participant_labels=["b", "c"], labels="decathlon")
    groups = options.find_subject_groups(workspace / "train")
    assert [[subject.id for subject in group] for group in groups] == [["b", "c"], ["e"]]
    assert {subject.labels for group in groups for subject in group} == {"decathlon"}


def test_train_reports_invalid_subjects_of_both_groups(run_cli, tmp_path):
    for name in ("train/a", "train/b", "val/c"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "t1.nii").write_text("damaged")
    options = ["--val", tmp_path / "val", "--recipe", "supervised"]
    result = run_cli("train", tmp_path / "train", "-o", tmp_path / "run", *options)
    assert result.exit_code == 1
    assert all(text in result.stderr for text in ("3 of 3", "(1) a:", "(2) b:", "(3) c:"))


def test_train_never_replaces_initial_model(workspace, model, tmp_path):
    path = shutil.copy(model.path, tmp_path / "model.onnx")
    with pytest.raises(RecontrastError, match=r"model\.onnx is an input"):
        train(workspace / "train", tmp_path, recipe="supervised", init=path, overwrite=True)
    assert path.read_bytes() == model.path.read_bytes()
