"""The checks of a scan's contrast, axes and ghosting, and the coverage of a lone scan."""

import numpy as np
import pytest
from helpers import apply_rigid_transform, subsample_volume

from recontrast import Contrast, RecontrastError, load
from recontrast.preprocessing.checks import Check
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.transforms.classification import Classification

T1 = Contrast.T1
T1C = Contrast.T1C


@pytest.fixture(scope="module")
def real_scans(brats_paths):
    return {contrast: subsample_volume(load(brats_paths[contrast])) for contrast in Contrast}


def add_motion_ghosting(volume, axis=1, fraction=0.5, shift_voxels=25):
    """Displace the object by a random shift during a `fraction` of the k-space lines along `axis`."""
    rng = np.random.default_rng(0)
    frequencies = np.fft.fftfreq(volume.shape[axis])
    shifts = rng.uniform(-shift_voxels, shift_voxels, frequencies.size) * (rng.random(frequencies.size) < fraction)
    k_space = np.fft.fft(np.moveaxis(volume.data, axis, -1)) * np.exp(-2j * np.pi * frequencies * shifts)
    return volume.with_data(np.moveaxis(np.abs(np.fft.ifft(k_space)), -1, axis) * (volume.data > 0))


def add_periodic_ghosting(volume, period=8):
    """Erase one of every `period` k-space lines along the anterior axis, which adds displaced copies of the object."""
    k_space = np.fft.fft(volume.data, axis=1)
    k_space[:, period::period] = 0
    return volume.with_data(np.abs(np.fft.ifft(k_space, axis=1)) * (volume.data > 0))


def test_preprocess_subject_accepts_simulated_contrasts_without_notes(scans):
    assert preprocess_subject({contrast: scans[contrast] for contrast in Contrast}).notes == ()


@pytest.mark.parametrize(
    ("actual", "declared"),
    [("t1c", "t1"), ("flair", "t1"), ("t2", "t1"), ("t1", "t1c"), ("t1", "flair"), ("t1", "t2"), ("flair", "t2")],
)
def test_contrast_check_names_both_contrasts(real_scans, actual, declared):
    actual, declared = Contrast(actual), Contrast(declared)
    with pytest.raises(RecontrastError, match=f"passed as {declared.label} but looks like {actual.label} .*--{actual}"):
        preprocess_subject({declared: real_scans[actual]})


def test_contrast_check_runs_before_registration(scans):
    with pytest.raises(RecontrastError, match="passed as FLAIR but looks like T2"):
        preprocess_subject({T1: scans["t1"], Contrast.FLAIR: apply_rigid_transform(scans["t2"], shift=(9, 0, 0))})


@pytest.mark.parametrize("percentiles", [[], [15, 55], range(10, 100, 10)])
def test_contrast_check_rejects_mask_and_label_maps(t1, percentiles):
    thresholds = [1e-3, *np.percentile(t1.data[t1.data > 0], percentiles)]
    with pytest.raises(RecontrastError, match="t1: it looks like a label map or a mask"):
        preprocess_subject({T1: t1.with_data(np.digitize(t1.data, thresholds))})


def test_contrast_check_rejects_noise_with_outline_of_brain(t1):
    noise = np.random.default_rng(0).rayleigh(100, t1.shape) * (t1.data > 0)
    with pytest.raises(RecontrastError, match="looks like none of the four contrasts"):
        preprocess_subject({T1: t1.with_data(noise)})


def test_contrast_check_rejects_rescaled_copy_that_classifier_accepts(monkeypatch, t1):
    undecided = Classification(dict.fromkeys(Contrast, 0.25), other=0, correct_axes=1, ghosting=0)
    monkeypatch.setattr("recontrast.preprocessing.pipeline.classify_scan", lambda scan: undecided)
    copy = t1.with_data(np.rint(3 * t1.data * np.linspace(0.9, 1.1, t1.shape[2])))
    with pytest.raises(RecontrastError, match=r"the T1 \(t1\) and the T1c \(t1\) are the same scan"):
        preprocess_subject({T1: t1, T1C: copy})
    assert preprocess_subject({T1: t1, T1C: copy}, allow=[Check.CONTRAST]).overrides == {Check.CONTRAST}


@pytest.mark.parametrize(
    "reorient",
    [lambda data: data.transpose(2, 0, 1)[:, ::-1], lambda data: data[:, ::-1], lambda data: data[:, :, ::-1]],
    ids=["permuted", "anterior_flipped", "superior_flipped"],
)
def test_axes_check_rejects_voxels_that_contradict_affine(real_scans, reorient):
    scan = real_scans[T1].with_data(reorient(real_scans[T1].data))
    with pytest.raises(RecontrastError, match=r"does not match the axes in its header.*--allow axes"):
        preprocess_subject({T1: scan})


@pytest.mark.parametrize("add_ghosting", [add_motion_ghosting, add_periodic_ghosting])
def test_preprocess_subject_flags_heavy_ghosting(real_scans, add_ghosting):
    [note] = preprocess_subject({T1: add_ghosting(real_scans[T1])}).notes
    assert note.startswith("T1: it appears to have heavy motion ghosting")


@pytest.mark.parametrize("start", [20, 35, 50])
def test_contrast_check_never_misnames_t1_slab_of_14_mm(real_scans, start):
    try:
        [message] = preprocess_subject({T1: real_scans[T1].crop(np.s_[0:, 0:, start : start + 7])}).notes
    except RecontrastError as error:
        message = str(error)
    assert "its field of view cuts through the brain" in message or "too thin to confirm that it is T1" in message


def test_contrast_check_rejects_thin_t2_slab_as_t1(real_scans):
    with pytest.raises(RecontrastError, match="too thin to confirm that it is T1"):
        preprocess_subject({T1: real_scans[Contrast.T2].crop(np.s_[0:, 0:, 35:45])})


def test_preprocess_subject_reports_coverage_of_lone_half_brain(real_scans):
    t1 = real_scans[T1]
    middle = int(np.median(np.nonzero(t1.data)[2]))
    [note] = preprocess_subject({T1: t1.crop(np.s_[0:, 0:, middle:])}).notes
    assert 40 <= int(note.split("covers about ")[1].split("%")[0]) <= 60
