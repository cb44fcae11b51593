"""Tests of `ablate`. The export is stubbed, so that a run's score is a function of its weights."""

import csv
from types import SimpleNamespace

import pytest
from scipy import stats

from recontrast.models.card import DirectionScores, ModelCard
from recontrast.training import ablation, monitoring, run

COMPONENTS = ["adversarial", "cycle", "voxel", "gradient", "perceptual", "structural", "unpaired"]


def read_card(path):
    return ModelCard.model_validate_json(path.read_text())


@pytest.fixture
def completed_runs(monkeypatch):
    """Stub the export, and return the directory names of the completed runs. The fourth run is interrupted once."""
    names = []
    interruptions = [KeyboardInterrupt]

    def export_stub(_, generator, card, subjects, path, display, routes):
        if len(names) == 3 and interruptions:
            raise interruptions.pop()
        psnr = 1000 * generator.stem.weight.sum().item()
        scores = DirectionScores(sources=["t1"], target="t2", subjects=1, brain_psnr=psnr, brain_ssim=0.5)
        path.write_text(card.model_copy(update={"scores": [scores]}).model_dump_json())
        names.append(path.parent.name)

    monkeypatch.setattr(run, "export_model", export_stub)
    monkeypatch.setattr(monitoring, "_VALIDATION_PATCH_COUNT", 1)
    monkeypatch.setattr(ablation, "Model", lambda path: SimpleNamespace(card=read_card(path)))
    return names


def test_ablate_trains_each_variant_resumes_and_reports_intervals(
    run_cli, workspace, common_arguments, completed_runs, tmp_path
):
    def run_ablation(steps=3):
        recipe = ["--recipe", workspace / "dual-cyclegan.toml", "--steps", steps, "--seeds", 2]
        return run_cli("ablate", workspace / "train", "-o", tmp_path, *recipe, *common_arguments)

    assert (run_ablation().exit_code, len(completed_runs)) == (130, 3)
    result = run_ablation()
    variants = ["full", *(f"without-{component}" for component in COMPONENTS)]
    assert completed_runs == [f"{variant}-seed{seed}" for seed in (0, 1) for variant in variants]
    assert (run_ablation().stdout, len(completed_runs)) == (result.stdout, 16)
    assert result.stdout == (tmp_path / "ablation.md").read_text(encoding="utf-8")
    assert result.stdout.count("| without ") == 7
    assert "a different number of steps" in run_ablation(steps=4).stderr

    cards = {
        variant: [read_card(tmp_path / f"{variant}-seed{seed}" / "model.onnx") for seed in (0, 1)]
        for variant in variants
    }
    assert "--without cycle" in cards["without-cycle"][1].command
    psnr = {variant: [card.scores[0].brain_psnr for card in runs] for variant, runs in cards.items()}
    assert len({value for values in psnr.values() for value in values}) == 16  # every component affects the weights
    rows = [
        row for row in csv.DictReader((tmp_path / "ablation.csv").read_text().splitlines()) if "psnr" in row["measure"]
    ]
    for row in rows[1:]:
        expected = stats.ttest_rel(psnr[row["variant"]], psnr["full"]).confidence_interval()
        assert (float(row["change_low"]), float(row["change_high"])) == pytest.approx(expected, abs=1e-3)
    assert [row["variant"] for row in rows] == variants


def test_ablate_rejects_unpaired_cohort_and_single_seed(run_cli, workspace, common_arguments, tmp_path):
    result = run_cli("ablate", workspace / "unpaired", "-o", tmp_path, *common_arguments)
    assert (result.exit_code, "requires paired subjects" in result.stderr) == (1, True)
    assert run_cli("ablate", workspace / "train", "-o", tmp_path, "--seeds", 1).exit_code == 2
