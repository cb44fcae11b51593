"""`validate`: scores, input validation, and the segmenter command."""

import json
import shlex
import shutil
import sys

import numpy as np
import onnx
import pytest
from helpers import read_csv, write_nifti, write_subject

from recontrast import Contrast, RecontrastError, load, save, score, synthesize, validate
from recontrast.evaluation.baselines import apply_lookup_table
from recontrast.evaluation.score_table import MODEL, Measure, ScoreDirection, ScoreKey, ScoreTable
from recontrast.models.card import TrainingData
from recontrast.training.export import serialize_model

# Thresholds T2 in a bounding box around the simulated tumour, and logs its last argument.
SEGMENTER = """
import sys, nibabel as nib, numpy as np
image = nib.load(sys.argv[1].removeprefix("--t2="))
data, labels = image.get_fdata(), np.zeros(image.shape, np.uint8)
box = np.s_[20:30, 45:55, 40:50]
labels[box] = 1 if data.max() < 500 else data[box] > np.median(data[box])
nib.save(nib.Nifti1Image(labels, image.affine), sys.argv[2])
open(sys.argv[3], "a").write(sys.argv[4] + "\\n")
"""


@pytest.fixture(scope="module")
def paired_cohort(tmp_path_factory, t1):
    """Write two subjects with a T1 and a T2."""
    root = tmp_path_factory.mktemp("pairs")
    return root, {
        name: write_subject(root, name, t1, ["t1", "t2"], power=exponent) for name, exponent in (("a", 1), ("b_1", 1.1))
    }


def read_values(directory, **filters):
    rows = (row for row in read_csv(directory / "scores.csv") if filters.items() <= row.items())
    return {row["subject"]: float(row["value"] or "nan") for row in rows}


def test_validate_matches_synthesize_and_score(run_cli, model, t1, tmp_path):
    files = write_subject(tmp_path / "cohort", "007", t1)
    write_subject(tmp_path / "cohort", "single", t1, ["t2"])
    options = ["--model", model.path, "--slices", "--brasyn", "--labels", "brats2023"]
    result = run_cli("validate", tmp_path / "cohort", "-o", tmp_path / "out", *options)
    assert result.exit_code == 0, result.stderr
    assert "single: skipped" in result.stderr
    table = ScoreTable.read(tmp_path / "out" / "scores.csv")
    assert [len(direction.sources) for direction in table.get_routes()] == [1, 1, 1, 3, 3, 3, 3]
    for direction in (table.get_routes()[1], table.get_routes()[3], table.get_routes()[6]):
        synthetic = synthesize(
            **{contrast.value: files[contrast] for contrast in direction.sources}, model=model, mark=False
        )[direction.target]
        for method, prediction in ((MODEL, synthetic), ("copy", files[direction.sources[0]])):
            expected = score(
                files[direction.target], prediction, files["seg"], labels="brats2023", slices=True, brasyn=True
            )
            for protocol, metrics in expected.items():
                actual = {
                    name: table.values[ScoreKey(direction, method, Measure(protocol, name))]["007"] for name in metrics
                }
                assert actual == pytest.approx(metrics, rel=1e-5)
    protocol = json.loads((tmp_path / "out" / "protocol.json").read_text())
    assert (protocol["model"], protocol["added_protocols"]) == (model.id, ["slices", "brasyn"])
    assert [subject["status"] for subject in protocol["subjects"]] == ["scored", "skipped"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "figures",
        "protocol.json",
        "report.html",
        "scores.csv",
    ]
    assert (tmp_path / "out" / "figures" / "slices.svg").exists()
    assert "False enhancement, ml" in result.stdout
    assert "--overwrite" in run_cli("validate", tmp_path / "cohort", "-o", tmp_path / "out").stderr


def test_apply_lookup_table_outperforms_copy(brats_paths):
    t1 = load(brats_paths["t1"])
    t2 = load(brats_paths["t2"])
    synthetic = apply_lookup_table(t1, Contrast.T1, Contrast.T2)
    assert np.array_equal(synthetic.data > 0, t1.data > 0)
    assert score(t2, synthetic)["brain"]["psnr"] > score(t2, t1)["brain"]["psnr"] + 1


@pytest.mark.parametrize(
    ("predict", "expected_conclusion"),
    [
        (lambda t1, t2: 3 * t1, "no better than the baselines"),
        (lambda t1, t2: (t1.max() + 1 - t1) * (t1 > 0), "no better than the baselines"),
        (lambda t1, t2: t2**1.05, "| too few patients for a verdict (1; it takes 6) |"),
    ],
    ids=["copy", "inverse", "accurate"],
)
def test_validate_compares_predictions_with_baselines(brats_paths, tmp_path, predict, expected_conclusion):
    scans = {name: load(brats_paths[name]) for name in ("t1", "flair")}
    scans = {name: scan.data[::2, ::2, ::2] for name, scan in scans.items()}
    for name, data in (scans | {"predictions": predict(*scans.values())}).items():
        write_nifti(
            tmp_path / ("predictions/p_flair.nii" if name == "predictions" else f"cohort/p_{name}.nii"),
            data,
            np.diag([-2.0, -2, 2, 1]),
        )
    assert (
        expected_conclusion
        in validate(tmp_path / "cohort", tmp_path / "out", predictions=tmp_path / "predictions").summary
    )


def test_validate_finds_predictions_and_reads_their_sources(paired_cohort, model, tmp_path):
    root, files = paired_cohort
    synthesis = synthesize(t1=files["b_1"]["t1"], to="t2", model=model)
    synthesis.save(tmp_path / "predictions", "b_1")
    external_path = write_nifti(
        tmp_path / "predictions" / "a" / "a-t2w-inference.nii.gz", synthesis["t2"].data, synthesis["t2"].affine
    )
    shutil.copy(files["a"]["t1"], external_path.parent)  # tools often copy their inputs into their output directory
    validate(root, tmp_path / "out", predictions=tmp_path / "predictions")
    for subject, sources, synthetic in (("a", "", external_path), ("b_1", "t1", synthesis["t2"])):
        actual = read_values(tmp_path / "out", sources=sources, method=MODEL, protocol="brain", metric="psnr")
        assert actual == pytest.approx({subject: score(files[subject]["t2"], synthetic)["brain"]["psnr"]})
    assert "copy of the acquired scan" in (tmp_path / "out" / "report.html").read_text()

    write_nifti(external_path, synthesis["t2"].data, np.eye(4))
    failed = validate(root, tmp_path / "out", predictions=tmp_path / "predictions", overwrite=True).failed
    assert "not on the grid" in failed["a"]
    with pytest.raises(RecontrastError, match=r"expected names like a_t2\.nii\.gz"):
        validate(root, tmp_path / "other", predictions=tmp_path / "out")


def test_validate_rejects_or_flags_training_subject(run_cli, paired_cohort, model, tmp_path):
    root, files = paired_cohort
    data = TrainingData(terms="", subjects=[{Contrast.T2: load(files["a"]["t2"]).compute_fingerprint()}])
    (path := tmp_path / "model.onnx").write_bytes(
        serialize_model(onnx.load(model.path), model.card.model_copy(update={"data": data}))
    )
    command = ["validate", root, "--model", path, "-o", tmp_path / "out", "--overwrite"]
    result = run_cli(*command)
    assert result.exit_code == 1
    assert "a_t2.nii: the model was trained or calibrated on it" in result.stderr
    assert set(read_values(tmp_path / "out")) == {"b_1"}
    result = run_cli(*command, "--allow-seen")
    assert result.exit_code == 0
    assert set(read_values(tmp_path / "out", flags="seen")) == {"a"}
    for text in (
        result.stdout,
        (tmp_path / "out" / "report.html").read_text(),
        run_cli("compare", tmp_path / "out").stdout,
    ):
        assert "Not a fair test: for 1 of the subjects, the model was trained on it" in text


def test_validate_rejects_or_flags_synthetic_ground_truth(model, t1, baseline_t2, tmp_path):
    write_subject(tmp_path / "cohort", "a", t1, ["t1"])
    save(baseline_t2, tmp_path / "cohort" / "a_t2.nii")
    with pytest.raises(RecontrastError, match=r"no subject could be scored.*a_t2\.nii: it is synthetic"):
        validate(tmp_path / "cohort", tmp_path / "out", model=model)
    assert not list((tmp_path / "out").iterdir())
    validation = validate(tmp_path / "cohort", tmp_path / "out", model=model, allow_synthetic=True)
    assert {(row["sources"], row["target"], row["flags"]) for row in read_csv(validation.scores)} == {
        ("t1", "t2", "synthetic_truth")
    }
    assert "Truth: itself synthetic T2" in validation.report.read_text()


def test_validate_runs_segmenter_without_shell(model, t1, tmp_path):
    write_subject(tmp_path / "cohort", "labelled", t1, ["t1", "t2"])
    write_subject(tmp_path / "cohort", "unlabelled", t1, ["t1", "t2"], seg=False)
    (script := tmp_path / "my segmenter.py").write_text(SEGMENTER)
    command = shlex.join([sys.executable, str(script), "--t2={t2}", "{out}", str(tmp_path / "calls")]) + " $HOME;ls"
    assert not validate(tmp_path / "cohort", tmp_path / "out", model=model, segmenter=command).failed
    assert (tmp_path / "calls").read_text().splitlines() == ["$HOME;ls"] * 4
    for subject, protocol in (("labelled", "segmentation"), ("unlabelled", "agreement")):
        actual = {
            (method, metric): read_values(tmp_path / "out", protocol=protocol, method=method, metric=f"{metric}_whole")[
                subject
            ]
            for method in ("acquired", MODEL)
            for metric in ("dice", "hd95")
        }
        assert (actual["acquired", "dice"], actual["acquired", "hd95"]) == (1, 0)
        assert actual[MODEL, "dice"] == pytest.approx(2 / 3, abs=0.01)
        assert actual[MODEL, "hd95"] > 1
    assert not read_values(tmp_path / "out", metric="dice_core")


@pytest.mark.parametrize(
    ("program", "expected_message"), [("exit('no GPU')", "exited with status 1: no GPU"), ("pass", "wrote no labels")]
)
def test_validate_keeps_image_scores_when_segmenter_fails(paired_cohort, model, tmp_path, program, expected_message):
    command = shlex.join([sys.executable, "-c", program, "{t1}", "{out}"])
    validation = validate(paired_cohort[0], tmp_path, model=model, segmenter=command)
    assert expected_message in validation.failed["a"]
    assert ScoreDirection((Contrast.T1,), Contrast.T2) in ScoreTable.read(validation.scores).get_routes()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--segmenter", "python {t1}"], "must contain {out}"),
        (["--segmenter", "python {t1} {t1ce} {out}"], "unknown placeholder {t1ce}"),
        (["--segmenter", "no-such-program {t1} {out}"], "must start with an executable"),
        (["--segmenter", "python '{t1} {out}"], "no closing quotation"),
        (["--from", "t1"], "requires predictions"),
        (["--labels", "nnunet"], "must be one of brats2015"),
        (["--segmenter-labels", "decathlon"], "requires segmenter"),
    ],
)
def test_validate_usage_error_exits_with_2(run_cli, tmp_path, arguments, expected_message):
    result = run_cli("validate", tmp_path, "-o", tmp_path / "out", *arguments)
    assert result.exit_code == 2
    assert expected_message in result.stderr
