"""Tests of multi-process training: two CPU ranks under each launcher, and data loader workers."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from training_helpers import (
    PAPER_LOSS_NAMES,
    SMALL_RECIPE_OVERRIDES,
    flatten_weights,
    load_checkpoint,
    make_recipe_text,
    read_log_rows,
)

from recontrast import Model, RecontrastError
from recontrast.training.distributed import make_fabric

# Runs the CLI, and records each rank's weights, scored subjects and written files.
RANK_SCRIPT = """
import json, os, sys
import torch
from recontrast.cli.main import main
from recontrast.training import export, run

record = {"scored": [], "written": []}
original_score_subject = export.score_subject

def score_and_record(model, entry, routes):
    record["scored"].append(entry.id)
    return original_score_subject(model, entry, routes)

def export_and_record(fabric, generator, *args):
    if os.environ.get("NO_EXPORT"):
        sys.exit()
    export.export_model(fabric, generator, *args)
    record["weights"] = torch.cat([parameter.flatten() for parameter in generator.parameters()]).tolist()
    with open(f"rank{fabric.global_rank}.json", "w") as file:
        json.dump(record, file)
    fabric.barrier()

def record_rename(event, args):
    if event == "os.rename":
        record["written"].append(os.path.basename(args[1]))

sys.addaudithook(record_rename)
run.export_model = export_and_record
export.score_subject = score_and_record
if __name__ == "__main__":  # data loader workers import this script
    main()
"""


@pytest.fixture
def start_training(workspace, common_arguments, tmp_path):
    if (os.cpu_count() or 1) < 2:
        pytest.skip("two ranks require two cores")
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    (tmp_path / "recipe.toml").write_text(
        make_recipe_text("dual-cyclegan", SMALL_RECIPE_OVERRIDES | {"validate_every": 5})
    )
    recipe = ["--recipe", "recipe.toml", "--without", "perceptual", "--steps", 6, "--keep", "last"]
    cohort = [workspace / "train", "--val", workspace / "two_contrasts", "--routes", "t1"]

    def start_process(*options, launcher=(), **environment):
        command = [sys.executable, *launcher, "rank.py", "train", *cohort, *recipe, *common_arguments, *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        return subprocess.Popen(list(map(str, command)), cwd=tmp_path, env=os.environ | environment, **pipes)

    return start_process


def wait_for_process(process):
    stdout, stderr = process.communicate(timeout=300)
    return process.returncode, stdout, stderr


def read_rank_records(directory):
    return [json.loads((directory / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_train_two_ranks_synchronize_weights_shard_scoring_and_write_once(start_training, tmp_path):
    exit_code, stdout, stderr = wait_for_process(start_training("-o", "run", "--devices", 2))
    assert exit_code == 0, stderr
    assert stdout.split() == [os.path.join("run", "model.onnx")]
    assert stderr.count("to validate on; 2 × cpu") == stderr.count("Brain PSNR") == 1
    rank_0_record, rank_1_record = read_rank_records(tmp_path)
    assert rank_0_record["weights"] == rank_1_record["weights"]
    assert (rank_0_record["scored"], rank_1_record["scored"]) == (["h", "j"], ["i"])
    outputs = {"checkpoint.pt", "log.csv", "model.onnx"}
    assert (outputs & set(rank_0_record["written"]), outputs & set(rank_1_record["written"])) == (outputs, set())
    assert len(list((tmp_path / "run" / "tensorboard").iterdir())) == 1
    scores = Model(tmp_path / "run" / "model.onnx").card.scores
    assert {direction.target: direction.subjects for direction in scores} == {"t2": 2, "flair": 1}
    assert all(read_log_rows(tmp_path / "run")[-1][name] for name in PAPER_LOSS_NAMES if name != "perceptual")
    rank_0_patches, rank_1_patches = (
        [patch for buffer in buffers for patch in buffer]
        for buffers in load_checkpoint(tmp_path / "run")["parts"]["pools"]["devices"]
    )
    assert not torch.equal(rank_0_patches[0], rank_1_patches[0])  # each rank samples different patches

    # Repeat the run: start it with torchrun on one node, and resume it as srun tasks on two nodes.
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", find_free_port()]
    exit_code, _, stderr = wait_for_process(
        start_training("-o", "staged", "--pause-at", 4, launcher=torchrun, NO_EXPORT="1")
    )
    assert exit_code == 0, stderr
    assert load_checkpoint(tmp_path / "staged")["history"]["step"] == 4
    slurm_environment = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "2",
        "SLURM_NTASKS_PER_NODE": "1",
    }
    slurm_environment |= {
        "SLURM_LOCALID": "0",
        "SLURM_NODELIST": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "OMP_NUM_THREADS": "1",
    }
    tasks = [
        start_training(
            "-o", "staged", "--resume", NO_EXPORT="1", SLURM_PROCID=rank, SLURM_NODEID=rank, **slurm_environment
        )
        for rank in "01"
    ]
    for exit_code, _, stderr in map(wait_for_process, tasks):
        assert exit_code == 0, stderr
    torch.testing.assert_close(
        flatten_weights(load_checkpoint(tmp_path / "staged")), flatten_weights(load_checkpoint(tmp_path / "run"))
    )


@pytest.mark.skipif(os.name != "posix", reason="it signals a process group")
def test_train_saves_checkpoint_on_sigterm_to_process_group(start_training, tmp_path):
    process = start_training("-o", "run", "--devices", 2, "--workers", 1, "--steps", 10**6)
    for line in process.stderr:
        if line.startswith("step 5 "):
            break
    os.killpg(process.pid, signal.SIGTERM)
    exit_code, _, stderr = wait_for_process(process)
    assert (exit_code, "Traceback" in stderr) == (128 + signal.SIGTERM, False), stderr
    assert f"Stopped at step {load_checkpoint(tmp_path / 'run')['history']['step']}; continue with --resume" in stderr


def test_make_fabric_uses_one_process_under_sbatch_without_srun(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert make_fabric("cpu").world_size == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    with pytest.raises(RecontrastError, match="--ntasks-per-node"):
        make_fabric("cpu")


def test_train_spawned_workers_give_identical_weights(run_training):
    original_start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        spawned = run_training("spawned", workers=1)
    finally:
        multiprocessing.set_start_method(original_start_method, force=True)
    assert torch.equal(flatten_weights(spawned), flatten_weights(run_training()))
