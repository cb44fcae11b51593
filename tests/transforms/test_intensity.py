"""Invariance of the synthesis to the input's intensity scale, and rejection of z-scored scans."""

import nibabel as nib
import numpy as np
import pytest
from helpers import compute_mean_absolute_difference
from scipy import ndimage

from recontrast import RecontrastError


@pytest.mark.parametrize("scale", [1, 1e-3, 1e4])
@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
def test_extract_brain_is_invariant_to_dtype_and_scale(synthesize_t2, t1, baseline_t2, tmp_path, dtype, scale):
    image = nib.Nifti1Image(t1.data * scale, t1.affine)
    image.set_data_dtype(dtype)
    nib.save(image, tmp_path / "t1.nii")
    assert (nib.load(tmp_path / "t1.nii").dataobj.inter != 0) == (dtype is np.int16)
    prediction = synthesize_t2(tmp_path / "t1.nii")
    assert np.abs(prediction.data - baseline_t2.data).max() < 0.2
    assert not prediction.data[t1.data == 0].any()


def test_extract_brain_excludes_interpolation_ringing(synthesize_t2, t1):
    with_ringing = ndimage.shift(t1.data, 0.3, order=3)
    assert with_ringing.min() < -1
    without_ringing = np.where(ndimage.shift(t1.data, 0.3, order=1) > 0, np.maximum(with_ringing, 0), 0)
    prediction = synthesize_t2(t1.with_data(with_ringing))
    assert prediction.data.min() == 0
    assert not prediction.data[~ndimage.binary_dilation(t1.data > 0, iterations=3)].any()
    assert compute_mean_absolute_difference(prediction, synthesize_t2(t1.with_data(without_ringing))) < 0.03


def test_extract_brain_treats_nan_as_background(synthesize_t2, t1, baseline_t2):
    prediction = synthesize_t2(t1.with_data(np.where(t1.data > 0, t1.data, np.nan)))
    assert np.array_equal(prediction.data, baseline_t2.data)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e6, 3e38, -1e6])
@pytest.mark.parametrize("index", [(30, 50, 50), (0, 0, 0), (3, 3, 80)])
def test_extract_brain_is_robust_to_one_outlier(synthesize_t2, t1, baseline_t2, value, index):
    data = t1.data.copy()
    data[index] = value
    prediction = synthesize_t2(t1.with_data(data))
    assert compute_mean_absolute_difference(prediction, baseline_t2) < 1e-4
    assert np.abs(prediction.data - baseline_t2.data).max() < 100


def test_extract_brain_inverts_whole_volume_z_scores(synthesize_t2, t1, baseline_t2):
    prediction = synthesize_t2(t1.with_data((t1.data - t1.data.mean()) / t1.data.std()))
    assert compute_mean_absolute_difference(prediction, baseline_t2) < 1e-4


@pytest.mark.parametrize("background", [0, -1, -20, np.nan])
def test_extract_brain_rejects_masked_z_scores(synthesize_t2, t1, background):
    brain_mask = t1.data > 0
    z_scores = (t1.data - t1.data[brain_mask].mean()) / t1.data[brain_mask].std()
    with pytest.raises(RecontrastError, match="z-scored"):
        synthesize_t2(t1.with_data(np.where(brain_mask, z_scores, background)))


def test_extract_brain_accepts_z_scores_with_minimum_as_background(synthesize_t2, t1, baseline_t2):
    brain_mask = t1.data > 0
    z_scores = (t1.data - t1.data[brain_mask].mean()) / t1.data[brain_mask].std()
    prediction = synthesize_t2(t1.with_data(np.where(brain_mask, z_scores, z_scores[brain_mask].min())))
    assert np.mean(prediction.data[brain_mask] > 0) > 0.999
    assert compute_mean_absolute_difference(prediction, baseline_t2) < 0.1
