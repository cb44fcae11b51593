"""The bundled skull stripper, on a phantom, and the checks of its mask."""

import numpy as np
import pytest
from phantoms import make_head_phantom
from scipy import ndimage

from recontrast import Contrast, RecontrastError, load
from recontrast.metrics.segmentation import compute_dice
from recontrast.preprocessing.exam import resample_mask
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.transforms.coarse_grid import resample_to_coarse_grid
from recontrast.transforms.skull_stripping import build_brain_mask, predict_brain_logits


@pytest.fixture(scope="module")
def phantom():
    return make_head_phantom()


def strip_skull(head):
    coarse = resample_to_coarse_grid(head)
    return build_brain_mask(coarse.with_data(predict_brain_logits(coarse)))


def test_preprocess_subject_strips_skull_without_extras(no_extras, phantom):
    head, expected = phantom
    exam = preprocess_subject({Contrast.T1: head})
    assert compute_dice(resample_mask(exam.mask, head), expected.data > 0) > 0.95
    assert "the skull was stripped, with a mask from the T1" in exam.notes


def test_strip_skull_ignores_intensity_scale_offset_and_invalid_voxels(phantom):
    head, _ = phantom
    data = np.pad(head.data[1:-1, 1:-1, 1:-1], 1)
    changed = 0.01 * data - 1000 * 0.01
    changed[40, 50, 50:53] = np.nan, np.inf, 1e9
    masks = (resample_mask(strip_skull(head.with_data(values)), head) for values in (data, changed))
    assert compute_dice(*masks) > 0.995


@pytest.mark.parametrize("intensity", [30, 220])
def test_strip_skull_keeps_cortical_tumour(phantom, intensity):
    head, brain = phantom
    x, y, z = np.indices(head.shape)
    center = np.array(ndimage.center_of_mass(brain.data)) + np.array([22, 0, 8])
    tumour = ((x - center[0]) ** 2 + (y - center[1]) ** 2 + (z - center[2]) ** 2 < 10**2) & (brain.data > 0)
    mask = resample_mask(strip_skull(head.with_data(np.where(tumour, intensity, head.data))), head)
    assert mask[tumour].mean() > 0.95


def test_build_brain_mask_removes_islands_and_fills_holes(phantom):
    _, brain = phantom
    logits = 8 * brain.data - 4
    logits[:12, :12, :12] = 4
    logits[*(slice(int(index) - 3, int(index) + 3) for index in ndimage.center_of_mass(brain.data))] = -4
    mask = build_brain_mask(brain.with_data(logits))
    assert ndimage.label(mask.data)[1] == 1
    assert np.array_equal(ndimage.binary_fill_holes(mask.data), mask.data > 0)
    assert compute_dice(resample_mask(mask, brain), brain.data > 0) > 0.995


@pytest.mark.parametrize(
    ("make_logits", "cause"),
    [
        (lambda brain: np.full(brain.shape, -4), "no brain was found"),
        (lambda brain: brain - 0.5, "boundary is uncertain"),
        (lambda brain: 8 * ndimage.binary_erosion(brain, iterations=13) - 4, "ml of brain, expected 700 to 2300"),
        (lambda brain: np.pad(np.full((40, 100, 45), 4), 5, constant_values=-4), "does not have a brain's shape"),
    ],
)
def test_build_brain_mask_reports_cause_of_rejection(phantom, make_logits, cause):
    _, brain = phantom
    with pytest.raises(RecontrastError, match=f"{cause}.*--mask"):
        build_brain_mask(brain.with_data(make_logits(brain.data)))


def test_strip_skull_gives_one_mask_for_all_contrasts_of_a_raw_exam(shared_directory):
    directory = shared_directory / "data/wild/bids/sub-04/ses-1/anat"
    t1, *others = (load(directory / f"sub-04_ses-1_{suffix}.nii.gz") for suffix in ("T1w", "T2w", "FLAIR"))
    expected = resample_mask(strip_skull(t1), t1)
    for head in others:
        assert compute_dice(resample_mask(strip_skull(head), t1), expected) > 0.96
