"""End-to-end tests with a full disk, a concurrent run, or a memory limit."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from helpers import write_subject
from PIL import Image

from recontrast import RecontrastError, load, synthesize_cohort, validate
from recontrast.evaluation.report import ReportWriter

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux resource limits")


def run_with_limit(limit, size, *arguments, cwd):
    program = f"import resource; resource.setrlimit(resource.{limit}, ({size},) * 2); import recontrast.__main__ as m"
    command = [sys.executable, "-B", "-c", f"{program}; m.main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=cwd)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@requires_linux
@pytest.mark.parametrize(
    "command",
    [
        "synth --t1 cohort/a_t1.nii -o out --model MODEL --allow contrast",
        "validate cohort -o out --model MODEL --allow contrast --routes t1",
        "features cover.png -o out/old.npz",
        "hide cover.png out/old.npz -o out/old.png --key k",
    ],
    ids=lambda command: command.split()[0],
)
def test_full_disk_reports_error_and_preserves_outputs(command, model, coarse_t1, tmp_path):
    write_subject(tmp_path / "cohort", "a", coarse_t1, ["t1", "t2"], seg=False)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256), np.uint8)).save(tmp_path / "cover.png")
    (output_directory := tmp_path / "out").mkdir()
    for name in ("old.npz", "old.png", "scores.csv", "sub-a_desc-synth_T2w.nii.gz"):
        (output_directory / name).write_text("old")
    original_files = read_files(output_directory)
    arguments = [model.path if argument == "MODEL" else argument for argument in command.split()]
    result = run_with_limit("RLIMIT_FSIZE", 4096, *arguments, "--overwrite", cwd=tmp_path)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "cannot be written" in result.stderr.splitlines()[-1]
    assert read_files(output_directory) == original_files


@requires_linux
@pytest.mark.parametrize("command", ["synth -o out --t1", "score huge.nii", "verify", "features -o out.npz"])
@pytest.mark.parametrize(("size", "cause"), [(2000, "above the limit"), (640, "memory")])
def test_oversized_scan_under_memory_limit_reports_one_line(command, size, cause, tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape([size] * 3)
    header.set_data_dtype(np.uint8)
    header["vox_offset"] = 352
    (tmp_path / "huge.nii").write_bytes(header.binaryblock)
    os.truncate(tmp_path / "huge.nii", 352 + 640**3)
    result = run_with_limit("RLIMIT_DATA", 10**9, *command.split(), "huge.nii", cwd=tmp_path)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["huge.nii"]


def test_concurrent_cohort_runs_process_subjects_once(model, coarse_t1, tmp_path):
    for index in range(4):
        write_subject(tmp_path / "cohort", f"s{index}", coarse_t1, ["t1"], power=1 + index / 100, seg=False)

    def run_cohort(_):
        return synthesize_cohort(tmp_path / "cohort", tmp_path / "out", model=model, allow=["contrast"], mark=False)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(run_cohort, range(2))
    assert [
        first_result.reused + second_result.reused for first_result, second_result in zip(first, second, strict=True)
    ] == [1] * 4
    assert all(load(path).label for result in (*first, *second) for path in result.outputs.values())
    assert len(list((tmp_path / "out").glob("sub-*/anat/*"))) == 4 * 6


def test_validate_does_not_overwrite_concurrent_output(model, coarse_t1, monkeypatch, tmp_path):
    write_subject(tmp_path / "cohort", "a", coarse_t1, ["t1", "t2"], seg=False)
    concurrent_output = tmp_path / "out" / "protocol.json"
    monkeypatch.setattr(ReportWriter, "finish", lambda *_: concurrent_output.write_text('{"concurrent": true}'))
    with pytest.raises(RecontrastError, match="already exists"):
        validate(tmp_path / "cohort", tmp_path / "out", model=model, allow=["contrast"], routes="t1")
    assert json.loads(concurrent_output.read_text()) == {"concurrent": True}
