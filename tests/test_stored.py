"""Backward-compatibility tests for released file formats. The files in `stored/` are never regenerated."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import STORED_DIRECTORY, read_csv, write_subject

from recontrast import Features, Model, compare, load, reveal, synthesize, verify
from recontrast.cosine_haar.image_io import read_image_2d
from recontrast.datasets.discovery import discover_subjects
from recontrast.evaluation.score_table import ScoreTable
from recontrast.inference.run_state import read_subject_states
from recontrast.training import load_generator
from recontrast.training.checkpoint import CheckpointManager
from recontrast.training.networks import build_generator
from recontrast.training.recipe import load_recipe


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_model_reproduces_outputs(t1, version):
    expected = json.loads((STORED_DIRECTORY / f"model-{version}.json").read_text())
    synthesis = synthesize(t1=t1, model=Model(STORED_DIRECTORY / f"model-{version}.onnx"), mark=False)
    for name, values in expected.items():
        assert np.allclose(synthesis[name].data[40, 20:80:6, 45], values, atol=0.5)


@pytest.mark.parametrize(("version", "recipe"), [(1, "recipe-1.toml"), (2, "recipe-1-dual.toml")])
def test_stored_checkpoint_restores_exported_weights(tmp_path, version, recipe):
    recipe = load_recipe(STORED_DIRECTORY / recipe)
    generator = build_generator(recipe.generator)
    shutil.copy(STORED_DIRECTORY / f"checkpoint-{version}.pt", tmp_path / "checkpoint.pt")
    history = CheckpointManager(tmp_path, recipe, {"seed": 0}).restore({"generator": generator}, print)
    assert history.step == history.rows[-1]["step"] == 250
    exported = load_generator(STORED_DIRECTORY / f"model-{version}.onnx").state_dict()
    assert all(torch.equal(tensor, exported[name]) for name, tensor in generator.state_dict().items())


def test_verify_decodes_version_1_watermarks():
    for name, key in (("mark-1.nii.gz", None), ("mark-1-keyed.nii.gz", "clé")):
        result = verify(STORED_DIRECTORY / name, key=key)
        assert (result.label, result.version, result.contrast, result.model) == ("", 1, "t1c", "1a2b3c4d")


@pytest.mark.parametrize("name", ["message-1.png", "message-1.nii.gz"])
def test_reveal_decodes_version_1_messages(name):
    assert reveal(STORED_DIRECTORY / name, "clé") == bytes(range(256))


def test_features_version_1_reconstruct_image():
    features = Features.load(STORED_DIRECTORY / "features-1.npz")
    image = read_image_2d(STORED_DIRECTORY / "message-1.png").data
    assert np.sqrt(np.mean((features.reconstruct() - image) ** 2)) == pytest.approx(features.scores["rmse"], rel=1e-4)
    assert features.scores["psnr"] > 25


def test_score_table_version_1_round_trips(tmp_path):
    ScoreTable.read(STORED_DIRECTORY / "scores-1.csv").write(tmp_path / "rewritten.csv")
    columns = ("subject", "sources", "target", "method", "protocol", "metric", "value", "flags")
    stored, rewritten = (
        {tuple(row[name] for name in columns) for row in read_csv(path)}
        for path in (STORED_DIRECTORY / "scores-1.csv", tmp_path / "rewritten.csv")
    )
    assert stored == rewritten
    assert compare(STORED_DIRECTORY / "scores-1.csv").differences


def test_manifest_and_subject_state_version_1_resolve_scans(coarse_t1, tmp_path):
    files = write_subject(tmp_path / "cohort", "007", coarse_t1, ["t1", "t2"])
    [subject] = discover_subjects(shutil.copy(STORED_DIRECTORY / "cohort-1.csv", tmp_path))
    assert (subject.id, subject.files) == ("007", files)
    (state_directory := tmp_path / "out" / ".recontrast" / "subjects").mkdir(parents=True)
    shutil.copy(STORED_DIRECTORY / "record-1.json", state_directory / "sub-007.json")
    [state] = read_subject_states(tmp_path / "out")
    assert (state.status, state.acquired, list(state.outputs)) == ("ok", ["t1", "t2"], ["t1c", "flair"])
    assert (tmp_path / "out" / state.cells["t2"]).samefile(files["t2"])


def test_subject_state_version_2_loads_all_fields(tmp_path):
    (state_directory := tmp_path / ".recontrast" / "subjects").mkdir(parents=True)
    path = shutil.copy(STORED_DIRECTORY / "record-2.json", state_directory / "sub-007.json")
    [state] = read_subject_states(tmp_path)
    assert json.loads(path.read_text()).items() <= state.model_dump(mode="json").items()
    assert (state.cohort, list(state.digests)) == ("../cohort", ["t1", "t2"])


def test_manifest_version_2_has_sessions_labels_and_unused_files(tmp_path):
    baseline, followup = discover_subjects(shutil.copy(STORED_DIRECTORY / "cohort-2.csv", tmp_path))
    assert (baseline.bids_prefix, followup.bids_prefix) == ("sub-P04_ses-baseline", "sub-P04_ses-followup")
    assert baseline.files == {
        "t1": tmp_path / "cohort/P04/baseline/t1.nii",
        "flair": tmp_path / "cohort/P04/baseline/flair.nii",
        "seg": tmp_path / "cohort/P04/baseline/flair_seg.nii",
    }
    assert (baseline.labels, baseline.seg_reference) == ("brats2021", "flair")
    assert [(file.location.name, file.possible_contrasts) for file in followup.unused] == [
        ("adc.nii", set()),
        ("t2.mnc", {"t2"}),
    ]


def test_load_reads_version_1_label(tmp_path):
    image = nib.Nifti1Image(np.ones((2, 2, 2), np.float32), np.eye(4))
    image.header["descrip"] = label = "SYNTHETIC T2 from T1+FLAIR; recontrast model 1a2b3c4d; not diagnostic"
    nib.save(image, tmp_path / "scan.nii")
    assert load(tmp_path / "scan.nii").label == label
