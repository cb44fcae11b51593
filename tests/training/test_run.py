"""End-to-end tests of `train` on a small simulated cohort."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from helpers import REPOSITORY_ROOT, STORED_DIRECTORY, write_nifti, write_subject
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import (
    PAPER_LOSS_NAMES,
    SMALL_RECIPE_OVERRIDES,
    flatten_weights,
    load_checkpoint,
    make_recipe_text,
    read_log_rows,
)

from recontrast import Contrast, Model, RecontrastError, load, score, synthesize
from recontrast.preprocessing.network_input import build_network_input
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.provenance.watermark.codec import WatermarkEncoder
from recontrast.training import distributed, load_generator, run, train
from recontrast.training.checkpoint import CheckpointManager
from recontrast.training.recipe import Recipe, load_recipe


@pytest.fixture(scope="module")
def completed_run(run_cli, workspace, common_arguments):
    """Train a small version of the default recipe through the CLI, with 90% warm-up, and return the result."""
    (workspace / "terms.txt").write_text("For tests only.\n")
    overrides = SMALL_RECIPE_OVERRIDES | {"supervised_warm_up": 0.9, "validate_every": 110}
    (workspace / "small.toml").write_text(make_recipe_text("dual-cyclegan", overrides))
    options = {"--recipe": "small.toml", "--val": "val", "--terms": "terms.txt", "-o": "run"}
    paths = [argument for flag, name in options.items() for argument in (flag, workspace / name)]
    result = run_cli("train", workspace / "train", *paths, *common_arguments, "--steps", 220)
    assert result.exit_code == 0, result.stderr
    return result


def test_train_card_scores_match_synthesize_and_score(completed_run, workspace):
    assert completed_run.stdout.strip() == str(workspace / "run" / "model.onnx")
    assert "4 subjects to train on, 3 of them paired, and 1 to validate on" in completed_run.stderr
    model = Model(workspace / "run" / "model.onnx")
    t1, t2, seg = (workspace / "val" / "e" / f"e_{name}.nii" for name in ("t1", "t2", "seg"))
    scores = score(t2, synthesize(t1=t1, model=model, mark=False)["t2"], seg)
    assert scores["brain"]["psnr"] > score(t2, load(t1).with_data(load(t1).data > 0))["brain"]["psnr"] + 4
    [direction_scores] = [
        direction_scores
        for direction_scores in model.card.scores
        if (direction_scores.sources, direction_scores.target) == (["t1"], "t2")
    ]
    assert (
        direction_scores.brain_psnr,
        direction_scores.brain_ssim,
        direction_scores.lesion_contrast_kept,
    ) == pytest.approx((scores["brain"]["psnr"], scores["brain"]["ssim"], scores["lesion_contrast"]["kept"]), abs=1e-3)
    assert len(model.card.scores) == 7
    assert direction_scores.uncertainty_spearman > 0.1
    assert 0.7 < direction_scores.uncertainty_coverage < 1


@pytest.mark.usefixtures("completed_run")
def test_train_logs_losses_to_csv_and_tensorboard(workspace):
    warm_up_row, last_row = read_log_rows(workspace / "run")
    assert [name for name in PAPER_LOSS_NAMES if warm_up_row[name]] == ["voxel", "structural"]
    assert all(float(last_row[name]) > 0 for name in PAPER_LOSS_NAMES)
    assert (last_row["step"], last_row["skipped"]) == ("220", "0")
    assert float(last_row["val_patch_psnr"]) > 20
    events = EventAccumulator(str(workspace / "run" / "tensorboard")).Reload()
    for name in PAPER_LOSS_NAMES:
        assert events.Scalars(f"loss/{name}")[-1].value == pytest.approx(float(last_row[name]), abs=1e-4)
    [tag] = events.Tags()["images"]
    assert [image.step for image in events.Images(tag)] == [110, 220]


@pytest.mark.usefixtures("completed_run")
def test_train_card_records_command_without_local_paths(workspace):
    model = Model(workspace / "run" / "model.onnx")
    assert model.card.command == (
        "recontrast train train -o run --val val --recipe small.toml --steps 220 --seed 0 --vgg vgg.safetensors "
        "--terms terms.txt --allow contrast"
    )
    assert model.card.data.terms == "For tests only."
    assert [len(subject) for subject in model.card.data.subjects] == [4, 4, 2, 1]
    assert model.card.data.subjects[0]["t1"] == load(workspace / "train/a/a_t1.nii").compute_fingerprint()
    for path in (workspace, REPOSITORY_ROOT, "site-packages"):
        assert str(path).encode() not in model.path.read_bytes()
    onnx.checker.check_model(model.path)


@pytest.mark.usefixtures("completed_run")
def test_load_generator_restores_trained_weights(workspace):
    trained_weights = load_checkpoint(workspace / "run")["history"]["best_weights"]
    loaded_weights = load_generator(workspace / "run" / "model.onnx").state_dict()
    assert list(loaded_weights) == list(trained_weights)
    assert all(torch.equal(loaded_weights[name], trained_weights[name]) for name in trained_weights)


def test_load_generator_matches_onnx_runtime(bundled_model, scans):
    network_input = build_network_input(
        preprocess_subject({Contrast.T1: scans["t1"], Contrast.T2: scans["t2"]}), multiple=bundled_model.card.stride
    )
    inputs = (network_input.images, np.float32([1, 0, 1, 0]), network_input.intensity_statistics, network_input.origin)
    with torch.no_grad():
        outputs = load_generator()(*(torch.from_numpy(value[None]) for value in inputs))
    assert outputs[0] is outputs.images
    expected = outputs.images[0].numpy()
    assert np.abs(bundled_model.predict(network_input) - expected).max() < 1e-4


@pytest.mark.parametrize(("keep", "step"), [("best", 2), ("last", 4)])
def test_train_keep_selects_exported_weights(run_training, exported_models, monkeypatch, keep, step):
    scores = iter([20, 25, 22, 21])
    validated_weights = []

    def record_validation(generator, *_):
        validated_weights.append(generator.stem.weight.clone())
        return {"val_patch_psnr": next(scores)}

    monkeypatch.setattr(run, "validate_patches", record_validation)
    options = {"overrides": {"validate_every": 1}, "keep": keep}
    run_training(pause_at=3, **options)
    run_training(resume=True, **options)
    generator, card = exported_models[-1]
    assert (card.steps, card.kept_step) == (4, step)
    assert [torch.equal(generator.stem.weight, weights) for weights in validated_weights] == [
        step_number == step for step_number in (1, 2, 3, 4)
    ]


def test_train_supervised_excludes_single_scan_subjects(run_training, workspace, capsys, tmp_path):
    checkpoint = run_training(base="supervised", val=workspace / "val")
    assert "Subjects excluded: 1" in capsys.readouterr().err
    assert set(checkpoint["parts"]) == {"generator", "muon", "adam"}
    assert [name for name in PAPER_LOSS_NAMES if name in read_log_rows(tmp_path / "run")[0]] == ["voxel", "structural"]
    with pytest.raises(RecontrastError, match=r"no subject is paired.*--recipe dual-cyclegan"):
        run_training("other", workspace / "unpaired", base="supervised")


def test_train_unpaired_cohort(run_training, workspace, exported_models, tmp_path):
    first_weights, second_weights = (
        flatten_weights(run_training(f"{step_number}", workspace / "unpaired", pause_at=step_number))
        for step_number in (1, 2)
    )
    assert not torch.equal(first_weights, second_weights)
    assert exported_models[-1][1].contrasts == ["t1", "t2"]
    run_training(cohort=workspace / "unpaired")
    [row] = read_log_rows(tmp_path / "run")
    assert [name for name in PAPER_LOSS_NAMES if row[name]] == ["adversarial", "cycle"]


def test_train_fine_tuning_freezes_generator_during_discriminator_warm_up(run_training, exported_models, tmp_path):
    initial = Model(STORED_DIRECTORY / "model-1.onnx")
    initial_weights = torch.cat([tensor.flatten() for tensor in load_generator(initial.path).state_dict().values()])
    options = {"init": initial.path, "overrides": {"discriminator.warm_up": 0.5, "generator.widths": [4, 4]}}
    first_checkpoint = run_training(pause_at=1, **options)
    second_checkpoint = run_training(pause_at=2, resume=True, **options)
    assert torch.equal(
        flatten_weights(second_checkpoint)[: len(initial_weights)], initial_weights
    )  # the weights of the new heads come last
    assert not torch.equal(
        flatten_weights(first_checkpoint, "discriminators"), flatten_weights(second_checkpoint, "discriminators")
    )
    assert not torch.equal(
        flatten_weights(run_training(resume=True, **options))[: len(initial_weights)], initial_weights
    )
    assert [row["step"] for row in read_log_rows(tmp_path / "run")] == ["4"]
    card = exported_models[-1][1]
    assert [(stage.model, stage.command) for stage in card.earlier] == [(initial.id, initial.card.command)]
    assert card.architecture == initial.card.architecture.model_copy(update={"heads": True})
    assert initial.card.data.terms in card.data.terms
    assert all(subject in card.data.subjects for subject in initial.card.data.subjects)


@pytest.mark.usefixtures("completed_run")
def test_train_fine_tuning_rejects_validation_on_pretraining_subjects(run_training, workspace):
    with pytest.raises(RecontrastError, match="--init was trained on validation subject a"):
        run_training(cohort=workspace / "two_contrasts", val=workspace / "train", init=workspace / "run" / "model.onnx")


def test_train_paper_recipe_at_published_size(workspace, exported_models, monkeypatch, tmp_path):
    overrides = {"patch": 24, "final_patch": 24, "batch": 1, "perceptual_slices": 1}
    (recipe := tmp_path / "paper.toml").write_text(make_recipe_text("paper", overrides))
    parts = {}  # the checkpoint file would be 1.5 GB

    def record_parts(_manager, _fabric, checkpoint_parts, _history):
        parts.update({name: part.state_dict() for name, part in checkpoint_parts.items()})

    monkeypatch.setattr(CheckpointManager, "save", record_parts)
    monkeypatch.setattr(run, "render_sample_slices", lambda *_: torch.zeros(1, 1))
    vgg = workspace / "vgg.safetensors"
    train(workspace / "train", tmp_path, recipe=recipe, steps=1, vgg=vgg, cache=workspace / "cache", allow=["contrast"])
    [row] = read_log_rows(tmp_path)
    assert all(float(row[name]) > 0 for name in PAPER_LOSS_NAMES)
    assert parts["generator"]["stages.17.weight"].shape == (256, 256, 3, 3, 3)
    assert not torch.equal(parts["generator"]["head.weight"], parts["backward_generator"]["head.weight"])
    assert {state["step"].item() for state in parts["adam"]["state"].values()} == {
        2
    }  # one paired and one unpaired update
    assert exported_models[-1][1].route.model_dump() == {"sources": ["t1"], "targets": ["t1c", "t2", "flair"]}


def test_train_fixed_direction_restricts_synthesis(run_cli, workspace, common_arguments, scans, tmp_path):
    overrides = {"patch": 24, "final_patch": 24, "batch": 1, "width": 1, "blocks": 1, "widths": [2] * 4, "epochs": 1}
    (recipe := tmp_path / "paper.toml").write_text(make_recipe_text("paper", overrides))
    direction_options = ["--from", "T2", "--to", "t1,flair", "--without", "perceptual"]
    result = run_cli(
        "train", workspace / "train", "-o", tmp_path, "--recipe", recipe, *direction_options, *common_arguments
    )
    assert result.exit_code == 0, result.stderr
    model = Model(tmp_path / "model.onnx")
    assert model.card.steps == len(model.card.data.subjects) == 3
    assert {tuple(direction_scores.sources) for direction_scores in model.card.scores} == {("t2",)}

    synthesis = synthesize(t2=scans["t2"], flair=scans["flair"], model=model)
    assert (list(synthesis), synthesis.sources) == (["t1"], ("t2",))
    assert np.array_equal(synthesis["t1"].data, synthesize(t2=scans["t2"], model=model)["t1"].data)
    for invalid_arguments in ({"t1": scans["t1"]}, {"t2": scans["t2"], "to": "t1c"}):
        with pytest.raises(RecontrastError, match=r"only makes T1\+FLAIR from T2"):
            synthesize(**invalid_arguments, model=model)

    network_input = build_network_input(preprocess_subject({Contrast.T2: scans["t2"]}), multiple=model.card.stride)
    inputs = (network_input.images, np.float32([0, 0, 1, 0]), network_input.intensity_statistics, network_input.origin)
    with torch.no_grad():
        expected = load_generator(model.path)(*(torch.from_numpy(value[None]) for value in inputs))[0][0].numpy()
    assert np.abs(model.predict(network_input) - expected).max() < 1e-2


def test_train_stops_after_minutes(run_training):
    history = run_training(steps=None, minutes=0.005, overrides={"validate_every": 1})["history"]
    assert history["seconds"] >= 0.3
    assert all(row["minutes"] < 0.005 for row in history["rows"][:-1])


def test_train_bf16_matches_fp32_and_is_default_if_native(run_training, monkeypatch):
    bf16_row, fp32_row = (
        run_training(name, precision=name, steps=2)["history"]["rows"][-1] for name in ("bf16", "fp32")
    )
    for name in PAPER_LOSS_NAMES:
        assert bf16_row[name] != fp32_row[name]
        assert bf16_row[name] == pytest.approx(fp32_row[name], rel=0.05)
    for native, expected in ((True, "bf16-mixed"), (False, "32-true")):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda native=native: {"avx512_bf16": native})
        assert distributed.make_fabric("cpu").strategy.precision.precision == expected


def test_train_reports_duplicates_and_rejects_them_in_validation(run_training, workspace, tmp_path, capsys):
    cohort = shutil.copytree(workspace / "unpaired", tmp_path / "cohort")
    shutil.copy(cohort / "f/f_t1.nii", cohort / "y_t1.nii")
    run_training(cohort=cohort, steps=1)
    assert "y is a copy of f" in capsys.readouterr().err
    (tmp_path / "val").mkdir()
    for name, original in (("t1", "unpaired/f/f_t1.nii"), ("t2", "val/e/e_t2.nii")):
        shutil.copy(workspace / original, tmp_path / f"val/z_{name}.nii")
    with pytest.raises(RecontrastError, match="subject z is the same patient as training subject f"):
        run_training("other", workspace / "unpaired", val=tmp_path / "val")


def test_train_rejects_scan_corrupted_after_caching(run_training, workspace, tmp_path):
    cohort = shutil.copytree(workspace / "train" / "c", tmp_path / "cohort")
    run_training(cohort=cohort, steps=1)
    (cohort / "c_t2.nii").write_bytes((cohort / "c_t2.nii").read_bytes()[:5000])
    with pytest.raises(RecontrastError, match=r"c_t2\.nii: truncated"):
        run_training("second", cohort=cohort)
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--device", "cuda:9"], "got 'cuda:9'"),
        (["--devices", "0"], "(--devices) must be in [1, "),
        (["--recipe", "best"], "one of: dual-cyclegan, paper, supervised"),
        (["--steps", "3", "--minutes", "1"], "not both"),
        (["--steps", "0"], "above 0, got 0"),
        (["--from", "t1", "--to", "t1,t2"], "T1 is in both"),
        (["--from", "pd"], "not a contrast"),
        (["--paired-fraction", "10"], "paired_fraction (--paired-fraction) must be in [0, 1], got 10.0"),
        (["--without", "ssim"], "a subset of: adversarial"),
    ],
)
def test_train_usage_error_is_one_line(run_cli, tmp_path, arguments, expected_message):
    result = run_cli("train", tmp_path, "-o", tmp_path / "run", *arguments)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, expected_message in line) == (2, True)


def test_bundled_model_stages_match_committed_recipes(bundled_model):
    stages = (*bundled_model.card.earlier, bundled_model.card)
    tools = REPOSITORY_ROOT / "tools"
    recipes = map(
        load_recipe, ("supervised", tools / "lesions.toml", "dual-cyclegan", tools / "varied.toml", "dual-cyclegan")
    )
    assert [Recipe.model_validate(stage.recipe) for stage in stages] == list(recipes)


def test_train_rejects_watermarked_scan_without_header_label(run_training, baseline_t2, t1, tmp_path):
    files = write_subject(tmp_path / "cohort", "a", t1, ["t1", "t2"])
    write_nifti(files["t2"], WatermarkEncoder(Contrast.T2, "1a2b3c4d")(baseline_t2).data, t1.affine)
    with pytest.raises(RecontrastError, match=r"a_t2\.nii: it is synthetic"):
        run_training(cohort=tmp_path / "cohort")


@pytest.mark.parametrize(("below", "init", "weighted"), [(3, None, False), (2, None, True), (4, "model-2.onnx", True)])
def test_train_lesion_weighting_requires_enough_tumours(run_training, tmp_path, below, init, weighted):
    run_training(overrides={"below": below}, init=init and STORED_DIRECTORY / init, steps=1)
    assert ("enhancement" in read_log_rows(tmp_path / "run")[-1]) == weighted
