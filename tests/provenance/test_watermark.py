"""Tests of watermark encoding, detection and `verify`."""

import json

import nibabel as nib
import numpy as np
import pytest
from helpers import write_nifti
from nibabel.affines import from_matvec
from scipy import ndimage
from treatments import WATERMARK_PERTURBATIONS

from recontrast import Contrast, RecontrastError, Volume, load, score, synthesize, verify
from recontrast.provenance.watermark.codec import WatermarkEncoder

ENCODER = WatermarkEncoder(Contrast.FLAIR, "00c0ffee")


@pytest.fixture(scope="module")
def unmarked_t2(bundled_model, brats_paths):
    return synthesize(t1=brats_paths["t1"], to="t2", model=bundled_model, mark=False)["t2"]


@pytest.fixture(scope="module")
def watermarked_t2(unmarked_t2):
    return ENCODER(unmarked_t2)


def drop_header(volume):
    """Return the voxels of `volume` without its label and affine."""
    return Volume(volume.data, np.eye(4))


@pytest.fixture(scope="module")
def watermarked_template(template):
    return ENCODER(template)


@pytest.mark.parametrize("perturbation", WATERMARK_PERTURBATIONS)
@pytest.mark.parametrize("fixture_name", ["watermarked_template", "watermarked_t2"])
def test_verify_decodes_watermark_after_perturbation(request, fixture_name, perturbation):
    data = WATERMARK_PERTURBATIONS[perturbation](request.getfixturevalue(fixture_name).data)
    result = verify(Volume(data, np.eye(4)))
    assert (result.mark, result.version, result.contrast, result.model) == ("decoded", 1, "flair", "00c0ffee")


def test_encoder_preserves_brain_mask_and_psnr(unmarked_t2, watermarked_t2, brats_paths):
    brain = unmarked_t2.data > 0
    assert np.array_equal(watermarked_t2.data > 0, brain)
    assert 0 < (watermarked_t2.data - unmarked_t2.data)[brain].std() < 0.02 * unmarked_t2.data[brain].std()
    before, after = (score(brats_paths["t2"], volume)["brain"]["psnr"] for volume in (unmarked_t2, watermarked_t2))
    assert abs(before - after) < 0.02


def test_verify_finds_no_watermark_in_unmarked_volumes(t1, scans):
    noise = np.random.default_rng(0).random((40, 40, 40))
    arrays = [
        noise,
        np.zeros((9, 9, 9)),
        np.ones((2, 30, 30)),
        np.tile(noise[:32, :32, :32], (2, 2, 2)),
        noise * np.nan,
    ]
    for volume in (t1, scans["flair"], *(Volume(data, np.eye(4)) for data in arrays)):
        assert not verify(volume).synthetic


def test_verify_requires_private_key(baseline_t2):
    privately_marked = drop_header(WatermarkEncoder(Contrast.T2, "12345678", "clé")(baseline_t2))
    assert verify(privately_marked, key="cle\u0301").model == "12345678"
    assert verify(privately_marked).mark == verify(privately_marked, key="other").mark == "none"
    assert verify(drop_header(ENCODER(baseline_t2)), key="clé").mark == "decoded"


def test_synth_watermarks_by_default(run_cli, run_synth, model, t1_file, tmp_path):
    outputs, sidecar = run_synth("--t1", t1_file, "--to", "t2")
    image = nib.load(outputs["t2"])
    copy = write_nifti(tmp_path / "copy.nii", np.rint(image.get_fdata()).astype(np.int16), image.affine)
    result = json.loads(run_cli("verify", copy, "--json").stdout)
    assert (result["mark"], result["label"], result["contrast"], result["model"]) == ("decoded", "", "t2", model.id)
    assert sidecar["Mark"] == "public key"
    lines = run_cli("verify", tmp_path).stdout.splitlines()
    assert sorted("synthetic;" in line for line in lines) == [False, True, True]


def test_synth_no_mark_keeps_label(run_synth, t1_file):
    outputs, sidecar = run_synth("--t1", t1_file, "--to", "t2", "--no-mark")
    result = verify(outputs["t2"])
    assert (sidecar["Mark"], result.mark, result.synthetic) == ("none", "none", True)


def test_synthesize_watermarks_thick_slices(template, model, tmp_path):
    data = ndimage.uniform_filter1d(template.data, 5, axis=2)[:, :, 32:142:5]
    thick = Volume(data, template.affine @ from_matvec(np.diag([1, 1, 5]), [0, 0, 32]))
    path = synthesize(t1=thick, to="t2", model=model).save(tmp_path, "a")["t2"]
    assert load(path).shape[2] == 22
    assert verify(drop_header(load(path))).mark == "decoded"


def test_synthesize_notes_grid_too_small_for_watermark(coarse_t1, model):
    tiny = Volume(coarse_t1.data[::3, ::3, ::3], coarse_t1.affine @ np.diag([3, 3, 3, 1]))
    synthesis = synthesize(t1=tiny, to="t2", model=model, allow=["size", "contrast"])
    assert synthesis["t2"].label
    assert not synthesis.watermark_encoders
    assert any("too small" in note for note in synthesis.notes)


def test_score_rejects_unlabelled_watermarked_reference(baseline_t2, t1):
    with pytest.raises(RecontrastError, match="itself synthetic"):
        score(Volume(ENCODER(baseline_t2).data, baseline_t2.affine), t1)
