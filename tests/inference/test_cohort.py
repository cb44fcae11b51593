"""`synthesize_cohort`, in threads and on a Dask cluster."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import write_nifti, write_subject

from recontrast import Contrast, RecontrastError, load, save, synthesize, synthesize_cohort, verify
from recontrast.inference import job


@pytest.fixture
def write_cohort(coarse_t1, tmp_path):
    """Return a function that writes `count` subjects with `contrasts`, named 00, 01 and so on."""

    def write_subjects(count, contrasts=("t1",)):
        subjects = ((f"{number:02}", 1 + number / 100) for number in range(count))
        return {
            name: write_subject(tmp_path / "cohort", name, coarse_t1, contrasts, power=exponent, seg=False)
            for name, exponent in subjects
        }

    return write_subjects


@pytest.fixture
def run_cohort(model, tmp_path):
    def run_synthesis(**options):
        results = synthesize_cohort(
            tmp_path / "cohort", tmp_path / "out", allow=["contrast"], **{"model": model} | options
        )
        return {result.id: result for result in results}

    return run_synthesis


def get_reprocessed_ids(results):
    assert not [entry.error for entry in results.values() if entry.error]
    return [name for name, entry in results.items() if not entry.reused]


def test_synthesize_cohort_completes_all_15_subsets(run_cohort, model, coarse_t1, tmp_path):
    subsets = [subset for count in range(1, 5) for subset in itertools.combinations(Contrast, count)]
    files = {
        f"{index:02}": write_subject(
            tmp_path / "cohort", f"{index:02}", coarse_t1, subset, power=1 + index / 50, seg=False
        )
        for index, subset in enumerate(subsets)
    }
    files["05"].pop("t2").unlink()
    before = {path: path.read_bytes() for path in (tmp_path / "cohort").iterdir()}
    results = run_cohort()
    assert {name: set(entry.outputs) for name, entry in results.items()} == {
        name: set(Contrast) - set(subject_files) for name, subject_files in files.items()
    }
    for name in ("05", "06", "12"):
        expected = synthesize(**files[name], model=model, allow=["contrast"])
        assert all(
            np.array_equal(load(path).data, expected[contrast].data) for contrast, path in results[name].outputs.items()
        )
    assert {path: path.read_bytes() for path in (tmp_path / "cohort").iterdir()} == before


def test_synthesize_cohort_isolates_failure_and_retries_on_rerun(run_cli, write_cohort, model, coarse_t1, tmp_path):
    write_cohort(3)
    corrupt_path = write_nifti(tmp_path / "cohort" / "bad_t1.nii.gz", coarse_t1.data, coarse_t1.affine)
    corrupt_path.write_bytes((content := corrupt_path.read_bytes())[:5000])
    command = ["synth", tmp_path / "cohort", "-o", tmp_path / "out", "--model", model.path, "--to", "t2", "--json"]
    result = run_cli(*command)
    subjects = json.loads(result.stdout)["subjects"]
    assert (result.exit_code, [entry["status"] for entry in subjects]) == (1, ["ok", "ok", "ok", "failed"])
    assert "bad_t1.nii.gz: truncated" in result.stderr
    assert subjects[0]["outputs"]["t2"] == str(tmp_path / "out/sub-00/anat/sub-00_desc-synth_T2w.nii.gz")
    corrupt_path.write_bytes(content)
    result = run_cli(*command)
    assert (result.exit_code, [entry["reused"] for entry in json.loads(result.stdout)["subjects"]]) == (
        0,
        [True] * 3 + [False],
    )


def test_synthesize_cohort_rerun_updates_stale_outputs(write_cohort, run_cohort, coarse_t1, tmp_path):
    files = write_cohort(4)
    first = run_cohort(to="t2")
    assert get_reprocessed_ids(run_cohort(to="t2")) == []
    write_nifti(files["00"]["t1"], 2 * coarse_t1.data, coarse_t1.affine)
    first["01"].outputs["t2"].write_bytes(b"truncated")
    write_subject(tmp_path / "cohort", "02", coarse_t1, ["t2"], seg=False)
    assert get_reprocessed_ids(run_cohort(to="t2")) == ["00", "01", "02"]
    assert not list((tmp_path / "out" / "sub-02").rglob("*synth*"))
    mtime_ns = first["03"].outputs["t2"].stat().st_mtime_ns
    assert len(run_cohort()["03"].outputs) == 3
    assert first["03"].outputs["t2"].stat().st_mtime_ns == mtime_ns
    assert len(get_reprocessed_ids(run_cohort(to="flair", mark=False))) == 4
    assert verify(first["03"].outputs["t2"]).mark == "none"


def test_synthesize_cohort_does_not_overwrite_foreign_files(write_cohort, run_cohort, tmp_path):
    write_cohort(1)
    (user_file := tmp_path / "out/sub-00/anat/sub-00_desc-synth_T2w.json").parent.mkdir(parents=True)
    user_file.write_text("user data")
    assert all("--overwrite" in run_cohort()["00"].error for _ in range(2))
    assert user_file.read_text() == "user data"
    assert get_reprocessed_ids(run_cohort(overwrite=True)) == ["00"]
    (tmp_path / "out" / "dataset_description.json").write_text('{"Name": "raw"}')
    with pytest.raises(RecontrastError, match="another BIDS data set"):
        run_cohort()


def test_synthesize_cohort_treats_synthetic_inputs_as_missing(run_cohort, model, t1, tmp_path):
    synthetic = synthesize(t1=write_nifti(tmp_path / "cohort/a_t1.nii", t1.data, t1.affine), model=model)
    save(synthetic["t2"], tmp_path / "cohort/a_t2.nii")
    write_nifti(tmp_path / "cohort/a_flair.nii", synthetic["flair"].data.astype(np.int16), t1.affine)
    [result] = run_cohort().values()
    assert np.array_equal(load(result.outputs["flair"]).data, synthetic["flair"].data)
    assert sorted(result.notes) == [f"{name}: it is synthetic, and was treated as missing" for name in ("FLAIR", "T2")]


def test_synthesize_cohort_retries_out_of_memory_subject(write_cohort, run_cohort, monkeypatch):
    write_cohort(2)
    attempts = []
    load_scans = job.load_scans

    def load_or_raise(sources, key):
        attempts.append(sources["t1"].name[:2])
        if attempts[-1] == "01" or attempts.count("00") == 1:
            raise MemoryError
        return load_scans(sources, key)

    monkeypatch.setattr(job, "load_scans", load_or_raise)
    assert [(entry.status, entry.out_of_memory) for entry in run_cohort().values()] == [("ok", False), ("failed", True)]
    assert attempts[2:] == ["00", "01"]


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA is enforced only on Linux")
@pytest.mark.parametrize(("limit_gb", "expected_status"), [(4, "ok"), (1.2, "failed")])
def test_synthesize_cohort_large_scan_under_memory_limit(write_cohort, model, t1, tmp_path, limit_gb, expected_status):
    write_cohort(1)
    data = np.pad(np.kron(t1.data, np.ones((4, 4, 3), np.float32)).astype(np.uint8), [(90, 90), (54, 54), (21, 21)])
    assert data.shape == (512, 512, 300)
    write_nifti(tmp_path / "cohort" / "large_t1.nii", data, t1.affine @ np.diag([1 / 4, 1 / 4, 1 / 3, 1]))
    program = (
        f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({int(limit_gb * 1e9)},) * 2); "
        "from recontrast.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "synth", tmp_path / "cohort", "-o", tmp_path / "out", "--json"]
    options = ["--model", model.path, "--allow", "contrast", "--to", "t2"]
    process = subprocess.run([*command, *options], capture_output=True, timeout=300)
    small, large = json.loads(process.stdout)["subjects"]
    assert (small["status"], large["status"]) == ("ok", expected_status)
    if expected_status == "ok":
        assert nib.load(large["outputs"]["t2"]).shape == data.shape
    else:
        assert large["error"].startswith("out of memory; ")
        assert not list((tmp_path / "out").glob("sub-large/anat/*"))


@pytest.mark.skipif(os.name != "posix", reason="requires SIGKILL")
def test_synthesize_cohort_resumes_after_sigkill(write_cohort, run_cohort, model, tmp_path):
    write_cohort(8)
    command = ["synth", tmp_path / "cohort", "-o", tmp_path / "out", "--model", model.path, "--allow", "contrast"]
    with subprocess.Popen([sys.executable, "-m", "recontrast", *command], stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGKILL)
    assert 0 < len(get_reprocessed_ids(results := run_cohort())) < 8
    assert all(load(path).label for entry in results.values() for path in entry.outputs.values())
    assert len(list((tmp_path / "out").glob("sub-*/anat/*"))) == 8 * 6


def test_synthesize_cohort_shards_partition_subjects(run_cli, write_cohort, run_cohort, tmp_path):
    names = list(write_cohort(5))
    shards = [list(run_cohort(shard=f"{index}/3", to="t2")) for index in (1, 2, 3)]
    assert sorted(itertools.chain(*shards)) == names
    assert max(map(len, shards)) < 5
    assert get_reprocessed_ids(run_cohort(to="t2")) == []
    for invalid_options in (["--shard", "0/3"], ["--t1", "x.nii"], ["--format", "png"]):
        assert run_cli("synth", tmp_path / "cohort", "-o", tmp_path / "out", *invalid_options).exit_code == 2


def test_run_on_cluster_survives_killed_worker(write_cohort, run_cohort, tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    import distributed
    import psutil

    write_cohort(8)
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
        ) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        future = pool.submit(run_cohort, scheduler=cluster.scheduler_address, to="t2")
        while not (list((tmp_path / "out").glob("sub-*/anat/sub-*.json")) or future.done()):
            time.sleep(0.02)
        busiest = max(cluster.scheduler.workers.values(), key=lambda worker: len(worker.processing))
        assert busiest.processing
        psutil.Process(busiest.pid).kill()
        results = future.result(120)
    assert [entry.status for entry in results.values()] == ["ok"] * 8
    assert get_reprocessed_ids(run_cohort(to="t2")) == []


def test_synthesize_cohort_writes_valid_bids_and_report(browser, run_cohort, model_with_heads, coarse_t1, tmp_path):
    for name in ("sub-04_ses-1", "sub-04_ses-2", "pt 01.v2 é"):
        write_subject(tmp_path / "cohort", name, coarse_t1, ["t2"], seg=False)
    run_cohort(model=model_with_heads, uncertainty=True)
    assert get_reprocessed_ids(run_cohort(model=model_with_heads, uncertainty=True, report=True)) == []
    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert len(browser.find_elements("css selector", ".synthesis img, .error img")) == 18
    validator = shutil.which("bids-validator-deno", path=Path(sys.executable).parent)
    process = subprocess.run(
        [validator, tmp_path / "out", "--json"],
        capture_output=True,
        text=True,
        env=os.environ | {"DENO_NO_UPDATE_CHECK": "1"},
    )
    report = json.loads(process.stdout)
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []
    assert report["summary"]["totalFiles"] >= 18
