"""Tests of checkpointing, resuming, and recovery from signals and failures."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import STORED_DIRECTORY
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import SMALL_RECIPE_OVERRIDES, flatten_weights, load_checkpoint, make_recipe_text, read_log_rows

from recontrast import Model, RecontrastError
from recontrast.errors import OutOfMemoryError
from recontrast.training import Options, run, trainer
from recontrast.training.methods.cyclegan import DualCycleGanMethod


@pytest.fixture
def checkpoint_every_step(monkeypatch):
    """Set the checkpoint interval to 0."""
    monkeypatch.setattr(trainer, "_CHECKPOINT_INTERVAL_SECONDS", 0)


@pytest.fixture
def install_step_hook(monkeypatch):
    """Return a function that installs `hook(step_number, batches)`, which may return replacement batches."""

    def install_hook(hook):
        original_step = DualCycleGanMethod.step
        step_numbers = itertools.count(1)

        def step_with_hook(self, batches, learning_rate_factor):
            return original_step(self, hook(next(step_numbers), batches) or batches, learning_rate_factor)

        monkeypatch.setattr(DualCycleGanMethod, "step", step_with_hook)

    return install_hook


def inject_nan(batches, batch_kind):
    return batches._replace(
        **{batch_kind: [batch._replace(images=batch.images * np.nan) for batch in getattr(batches, batch_kind)]}
    )


@pytest.mark.parametrize("base", ["dual-cyclegan", "supervised"])
def test_resume_matches_uninterrupted_run(run_training, base):
    options = {"base": base, "steps": 20, "overrides": {"validate_every": 7, "final_patch": 28}}
    uninterrupted = run_training("uninterrupted", **options)
    assert run_training(pause_at=10, **options)["history"]["step"] == 10
    resumed = run_training(resume=True, **options)
    for name in uninterrupted["parts"].keys() - {"adam", "muon", "discriminator_adam"}:
        torch.testing.assert_close(resumed["parts"][name], uninterrupted["parts"][name], rtol=0, atol=0)
    for row, expected in zip(resumed["history"]["rows"], uninterrupted["history"]["rows"], strict=True):
        assert row | {"minutes": 0} == expected | {"minutes": 0}


def test_resume_depends_on_replay_buffer_and_seed(run_training, tmp_path):
    uninterrupted = run_training("uninterrupted", steps=8)
    paused = run_training(steps=8, pause_at=5)
    paused["parts"]["pools"]["devices"] = [[[] for _ in range(4)]]
    torch.save(paused, tmp_path / "run" / "checkpoint.pt")
    assert not torch.equal(flatten_weights(run_training(steps=8, resume=True)), flatten_weights(uninterrupted))
    assert not torch.equal(flatten_weights(run_training("other", steps=8, seed=1)), flatten_weights(uninterrupted))


@pytest.mark.parametrize(
    ("signal_number", "expected_exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_fit_saves_checkpoint_on_stop_signal(
    run_training, install_step_hook, tmp_path, signal_number, expected_exception
):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    original_handler = signal.getsignal(signal_number)
    install_step_hook(lambda step_number, _: signal.raise_signal(signal_number) if step_number == 2 else None)
    with pytest.raises(expected_exception):
        run_training()
    assert load_checkpoint(tmp_path / "run")["history"]["step"] == 2
    assert signal.getsignal(signal_number) is original_handler


@pytest.mark.usefixtures("checkpoint_every_step")
@pytest.mark.parametrize("corruption", ["truncated", "missing"])
def test_restore_falls_back_to_previous_checkpoint(run_training, tmp_path, capsys, corruption):
    options = {"overrides": {"validate_every": 1}}
    latest_path = tmp_path / "run" / "checkpoint.pt"
    uninterrupted = run_training("uninterrupted", **options)
    run_training(pause_at=3, **options)
    latest_path.write_bytes(latest_path.read_bytes()[:-999])
    if corruption == "missing":  # the process was killed between the two renames
        latest_path.rename(latest_path.with_name(".0123abcd.checkpoint.pt"))
    run_training(resume=True, pause_at=3, **options)
    assert "resuming from the previous checkpoint, at step 2" in capsys.readouterr().err
    assert torch.load(latest_path.with_name("checkpoint-previous.pt"), weights_only=True)["history"]["step"] == 2
    assert torch.equal(flatten_weights(run_training(resume=True, **options)), flatten_weights(uninterrupted))
    assert not list(latest_path.parent.glob(".*checkpoint*"))
    assert [row["step"] for row in read_log_rows(latest_path.parent)] == ["1", "2", "3", "4"]
    events = EventAccumulator(str(latest_path.parent / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss/voxel")] == [1, 2, 3, 4]


@pytest.mark.usefixtures("checkpoint_every_step")
def test_save_keeps_last_checkpoint_if_disk_is_full(run_training, install_step_hook, monkeypatch, tmp_path):
    def raise_disk_full(path, _):
        path.write_text("partial")
        raise OSError(28, os.strerror(28))

    install_step_hook(
        lambda step_number, _: monkeypatch.setattr(Path, "write_bytes", raise_disk_full) if step_number == 3 else None
    )
    with pytest.raises(RecontrastError, match=r"checkpoint\.pt cannot be written: no space"):
        run_training()
    assert load_checkpoint(tmp_path / "run")["history"]["step"] == 2


def test_train_rejects_implicit_overwrite_and_mismatched_resume(run_training, tmp_path):
    run_training(steps=1)
    with pytest.raises(RecontrastError, match="already contains a run"):
        run_training()
    conflicting_options = {
        "seed": {"seed": 5},
        "recipe": {"without": ["cycle"]},
        "paired fraction": {"paired_fraction": 0.1},
    }
    for name, options in conflicting_options.items():
        with pytest.raises(RecontrastError, match=f"a different {name}"):
            run_training(resume=True, **options)
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(RecontrastError, match="another process is training"):
        run_training(resume=True)
    assert run_training(steps=2, resume=True)["history"]["step"] == 2
    assert run_training(steps=1, seed=5, overwrite=True)["history"]["step"] == 1
    (tmp_path / "run" / "checkpoint.pt").write_text("invalid")  # the overwritten run must not be the fallback
    with pytest.raises(RecontrastError, match=r"checkpoint\.pt: not a readable checkpoint"):
        run_training(resume=True)


def test_train_preserves_foreign_log_and_event_files(run_training, tmp_path):
    (event_directory := tmp_path / "run" / "tensorboard").mkdir(parents=True)
    foreign_paths = [tmp_path / "run" / "log.csv", event_directory / "events.out.tfevents.1.host"]
    for path in foreign_paths:
        path.write_text("foreign")
    with pytest.raises(RecontrastError, match="already contains a run"):
        run_training()
    assert foreign_paths[0].read_text() == "foreign"
    for _ in range(2):
        run_training(steps=1, overwrite=True)
    assert (foreign_paths[1].read_text(), len(list(event_directory.iterdir()))) == ("foreign", 2)


@pytest.mark.parametrize("batch_kind", ["paired", "unpaired"])
def test_fit_skips_and_logs_single_overflow(run_training, install_step_hook, batch_kind):
    install_step_hook(lambda step_number, batches: inject_nan(batches, batch_kind) if step_number == 3 else None)
    checkpoint = run_training()
    assert [(row["step"], row["skipped"]) for row in checkpoint["history"]["rows"]] == [(4, 1)]
    assert all(flatten_weights(checkpoint, part).isfinite().all() for part in ("generator", "discriminators"))
    assert all(patch.isfinite().all() for buffer in checkpoint["parts"]["pools"]["devices"][0] for patch in buffer)


@pytest.mark.usefixtures("checkpoint_every_step", "exported_models")
def test_fit_aborts_on_consecutive_overflows_and_keeps_valid_checkpoint(
    run_cli, workspace, common_arguments, install_step_hook, tmp_path
):
    install_step_hook(lambda step_number, batches: inject_nan(batches, "paired") if step_number > 2 else None)
    (recipe := tmp_path / "recipe.toml").write_text(make_recipe_text("dual-cyclegan", SMALL_RECIPE_OVERRIDES))
    result = run_cli(
        "train", workspace / "train", "-o", tmp_path, "--recipe", recipe, "--steps", 100, *common_arguments
    )
    assert result.exit_code == 1
    assert "diverged at step 22" in result.stderr.splitlines()[-1]
    assert load_checkpoint(tmp_path)["history"]["step"] == 2
    assert flatten_weights(load_checkpoint(tmp_path)).isfinite().all()


def test_train_translates_out_of_memory_error(run_training, install_step_hook):
    install_step_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(OutOfMemoryError, match="out of memory; lower the recipe's batch"):
        run_training()


def test_resume_from_format_version_1(run_training, workspace, monkeypatch, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(STORED_DIRECTORY / "checkpoint-1.pt", tmp_path / "run" / "checkpoint.pt")
    before = load_checkpoint(tmp_path / "run")
    get_run_identity = run.get_run_identity
    # The stored fingerprints are of simulated scans, whose rounding depends on the machine.
    monkeypatch.setattr(
        run, "get_run_identity", lambda *args: get_run_identity(*args) | {"cohort": before["settings"]["cohort"]}
    )
    after = run_training(recipe=STORED_DIRECTORY / "recipe-1.toml", val=workspace / "val", steps=252, resume=True)
    assert [row["step"] for row in after["history"]["rows"]][-2:] == [250, 252]
    assert {state["step"].item() for state in after["parts"]["adam"]["state"].values()} == {252}
    assert 0 < (flatten_weights(after) - flatten_weights(before)).abs().max() < 0.01


def test_resume_rejects_changed_initial_model(run_training, monkeypatch):
    old_model = Model(STORED_DIRECTORY / "model-1.onnx")
    new_model = Model(STORED_DIRECTORY / "model-1.onnx")
    new_model.id = "1a2b3c4d"
    releases = iter([old_model, new_model])
    monkeypatch.setattr(Options, "load_initial_model", lambda _: next(releases))
    run_training(init="bundled", pause_at=1)
    with pytest.raises(RecontrastError, match="the checkpoint has a different starting model"):
        run_training(init="bundled", resume=True)
