"""The `synth` and `demo` commands, their outputs, and model files."""

import hashlib
import itertools
import json

import matplotlib.image
import nibabel as nib
import numpy as np
import onnx
import pytest
from helpers import compute_mean_absolute_difference, write_nifti

from recontrast import Contrast, Model, RecontrastError, load, runtime, score, synthesize
from recontrast.io.header_label import make_label
from recontrast.models.card import FORMAT_VERSION
from recontrast.training.export import serialize_model


def test_synth_writes_three_labelled_volumes_on_input_grid(run_synth, t1_file, model, tmp_path):
    before = t1_file.read_bytes()
    outputs, _ = run_synth("--t1", t1_file)
    assert {name: path.name for name, path in outputs.items()} == {
        "t1c": "sub-p01_ce-gad_desc-synth_T1w.nii.gz",
        "t2": "sub-p01_desc-synth_T2w.nii.gz",
        "flair": "sub-p01_desc-synth_FLAIR.nii.gz",
    }
    source = nib.load(t1_file)
    brain = source.get_fdata() > 0
    model_id = hashlib.sha256(model.path.read_bytes()).hexdigest()[:8]
    for name, path in outputs.items():
        image = nib.load(path)
        assert image.get_data_dtype() == np.float32
        assert np.array_equal(image.affine, source.affine)
        assert np.mean((image.get_fdata() > 0) != brain) < 1e-4
        assert image.get_fdata()[brain].mean() == pytest.approx(1000, rel=1e-3)
        expected = f"SYNTHETIC {Contrast(name).label} from T1; recontrast model {model_id}"
        assert image.header["descrip"].item().decode().startswith(expected)
        text = path.with_suffix("").with_suffix(".json").read_text()
        sidecar = json.loads(text)
        assert (sidecar["Synthetic"], sidecar["Contrast"], sidecar["SourceContrasts"]) == (True, name, ["t1"])
        assert sidecar["Model"]["Id"] == model_id
        assert "p01" not in text
    assert len(list((tmp_path / "out").iterdir())) == 6
    assert t1_file.read_bytes() == before


def test_make_label_fits_nifti_header():
    assert len(make_label(Contrast.T1, [Contrast.T1C, Contrast.T2, Contrast.FLAIR], "0" * 8)) < 80


def test_synthesize_completes_every_subset_without_mutating_inputs(model, scans):
    before = {name: scan.data.copy() for name, scan in scans.items()}
    flairs = []
    for count in (1, 2, 3, 4):
        for subset in itertools.combinations(scans, count):
            synthesis = synthesize(**{name: scans[name] for name in subset}, model=model)
            assert list(synthesis) == [name for name in scans if name not in subset]
            flairs += [synthesis["flair"]] if "flair" in synthesis else []
    assert all(compute_mean_absolute_difference(a, b) > 1e-3 for a, b in itertools.combinations(flairs, 2))
    assert all(np.array_equal(scans[name].data, data) for name, data in before.items())


@pytest.mark.parametrize("to", [["--to", "T2w, t2-FLAIR"], ["--to", "flair", "--to", "t2"]])
def test_synth_to_selects_targets(run_synth, t1_file, to):
    assert list(run_synth("--t1", t1_file, *to)[0]) == ["t2", "flair"]


def test_synth_requires_overwrite_for_existing_file(run_cli, run_synth, t1_file, model, tmp_path):
    (tmp_path / "out").mkdir()
    (user_file := tmp_path / "out" / "sub-p01_desc-synth_FLAIR.json").write_text("user data")
    result = run_cli("synth", "--t1", t1_file, "--model", model.path, "-o", tmp_path / "out", "--json")
    assert result.exit_code == 1
    assert "--overwrite" in result.stderr
    [subject] = json.loads(result.stdout)["subjects"]
    assert (subject["id"], subject["status"], subject["outputs"]) == ("p01", "failed", {})
    assert list(user_file.parent.iterdir()) == [user_file]
    assert user_file.read_text() == "user data"
    run_synth("--t1", t1_file, "--overwrite")
    assert json.loads(user_file.read_text())["Synthetic"]


def test_synthesize_and_score_reject_renamed_output(run_synth, model, t1, t1_file, tmp_path):
    renamed_path = run_synth("--t1", t1_file, "--to", "t2")[0]["t2"].rename(tmp_path / "p01_t2.nii.gz")
    with pytest.raises(RecontrastError, match=r"p01_t2\.nii\.gz: it is synthetic"):
        synthesize(t1=t1, t2=renamed_path, model=model)
    with pytest.raises(RecontrastError, match="truth is itself synthetic"):
        score(renamed_path, t1)
    assert score(renamed_path, renamed_path, allow_synthetic=True)["brain"]["ssim"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--to", "pd"], "'pd' is not a contrast: choose from t1, t1c, t2, flair"),
        (["--to", "t1"], "both an input and a target"),
        (["--allow", "all"], "choose from skull, size"),
        (["--memory", "nan"], "memory_gb (--memory) must be positive and finite, got nan"),
        (None, "no input scan"),
    ],
)
def test_synth_usage_error_exits_with_2(run_cli, t1_file, tmp_path, arguments, expected_message):
    result = run_cli("synth", *(["--t1", t1_file, *arguments] if arguments else []), "-o", tmp_path / "out", "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected_message in result.stderr


def test_synth_rejects_file_as_output_directory(run_cli, model, t1_file):
    result = run_cli("synth", "--t1", t1_file, "--model", model.path, "-o", t1_file)
    assert result.exit_code == 1
    assert "taken by a file" in result.stderr


def write_with_card_text(model, path, text):
    graph = onnx.load(model.path)
    onnx.helper.set_model_props(graph, {"recontrast.card": text} if text else {})
    onnx.save(graph, path)


def write_with_card(model, path, **changes):
    path.write_bytes(serialize_model(onnx.load(model.path), model.card.model_copy(update=changes)))


def write_with_flipped_bit(model, path):
    weights = next(
        tensor.raw_data for tensor in onnx.load(model.path).graph.initializer if tensor.name == "stem.weight"
    )
    path.write_bytes(model.path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))


INVALID_MODELS = {
    "absent": (lambda model, path: None, "no such file"),
    "empty": (lambda model, path: path.write_bytes(b""), "not an ONNX model"),
    "text": (lambda model, path: path.write_text("version https://git-lfs"), "not an ONNX model"),
    "truncated": (lambda model, path: path.write_bytes(model.path.read_bytes()[:9000]), "not an ONNX model"),
    "foreign": (lambda model, path: write_with_card_text(model, path, None), "no readable model card"),
    "garbled": (lambda model, path: write_with_card_text(model, path, "[1"), "no readable model card"),
    "field": (lambda model, path: write_with_card(model, path, stride=0), "card is damaged (stride"),
    "future": (lambda model, path: write_with_card(model, path, format_version=FORMAT_VERSION + 1), "newer recontrast"),
    "narrow": (lambda model, path: write_with_card(model, path, contrasts=[Contrast.T2]), "not trained on T1"),
    "bit": (write_with_flipped_bit, "checksum"),
}


@pytest.mark.parametrize("name", INVALID_MODELS)
def test_synth_rejects_invalid_model(run_cli, model, t1_file, tmp_path, capfd, name):
    write_invalid_model, expected_message = INVALID_MODELS[name]
    write_invalid_model(model, path := tmp_path / "model.onnx")
    result = run_cli("synth", "--t1", t1_file, "--model", path, "-o", tmp_path / "out")
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    assert line.startswith(f"Error: {path}: ")
    assert expected_message in line
    assert capfd.readouterr() == ("", "")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        (["AzureExecutionProvider", "CPUExecutionProvider"], ["CPUExecutionProvider"]),
        (["CPUExecutionProvider", "CUDAExecutionProvider"], ["CUDAExecutionProvider", "CPUExecutionProvider"]),
    ],
)
def test_open_session_prefers_cuda_and_excludes_remote_providers(monkeypatch, installed, expected):
    monkeypatch.setattr(runtime.onnxruntime, "get_available_providers", lambda: installed)
    monkeypatch.setattr(runtime, "Session", lambda *_, providers, **__: providers)
    assert [
        provider if isinstance(provider, str) else provider[0] for provider in runtime.open_session(b"")
    ] == expected


def test_open_session_falls_back_to_cpu(monkeypatch):
    def create_session(*_, providers, **__):
        if len(providers) > 1:
            raise RuntimeError("CUDA failure 100: no CUDA-capable device is detected")
        return providers

    monkeypatch.setattr(runtime.onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(runtime, "Session", create_session)
    assert runtime.open_session(b"") == ["CPUExecutionProvider"]


def test_demo_writes_plausible_contrasts_and_figure(run_cli, template, tmp_path):
    result = run_cli("demo", "-o", tmp_path)
    assert result.exit_code == 0
    *volumes, figure_path = result.stdout.splitlines()
    t1c, t2, flair = (load(path).data for path in volumes)
    csf_mask = (template.data > 0) & (template.data < 90)
    white_matter_mask = template.data > 210
    assert t1c[csf_mask].mean() < 0.8 * t1c[white_matter_mask].mean()
    assert t2[csf_mask].mean() > 1.5 * t2[white_matter_mask].mean()
    assert flair[csf_mask].mean() < 0.8 * flair[white_matter_mask].mean()
    assert matplotlib.image.imread(figure_path)[..., :3].std() > 0.1
    assert run_cli("demo", "-o", tmp_path).exit_code == 1


def test_card_of_bundled_model_is_complete(run_cli, bundled_model):
    assert bundled_model.path.stat().st_size < 15e6
    assert (
        bundled_model.card.data.terms
        == bundled_model.path.with_name("model-terms.txt").read_text(encoding="utf-8").strip()
    )
    assert len(bundled_model.card.data.subjects) == 95
    assert len(bundled_model.card.scores) == 28
    assert bundled_model.card.command in run_cli("card").stdout
    assert json.loads(run_cli("card", "--json").stdout)["steps"] == Model().card.steps


def test_synthesize_with_bundled_model_outperforms_oracle_curve(bundled_model, brats_paths):
    t1 = load(brats_paths["t1"])
    synthesis = synthesize(t1=t1, model=bundled_model)
    brain = t1.data > 0
    bins = np.digitize(t1.data[brain], np.percentile(t1.data[brain], np.linspace(0, 100, 65)[1:-1]))
    for name in ("t2", "flair"):
        ground_truth = load(brats_paths[name])
        curve = np.zeros(t1.shape)
        curve[brain] = (np.bincount(bins, ground_truth.data[brain]) / np.maximum(np.bincount(bins), 1))[bins]
        assert (
            score(ground_truth, synthesis[name])["brain"]["psnr"]
            > score(ground_truth, t1.with_data(curve))["brain"]["psnr"]
        )
    assert all(t1.compute_fingerprint() not in subject.values() for subject in bundled_model.card.data.subjects)


def test_synth_infers_id_from_directory(run_synth, t1, tmp_path):
    outputs, _ = run_synth("--t1", write_nifti(tmp_path / "007" / "T1.nii", t1.data, t1.affine), "--to", "t2")
    assert outputs["t2"].name == "sub-007_desc-synth_T2w.nii.gz"
