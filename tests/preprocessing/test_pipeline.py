"""Loading, skull stripping and registration."""

import numpy as np
import pytest
from helpers import apply_rigid_transform, subsample_volume, write_nifti
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from recontrast import Contrast, RecontrastError, Volume, load, synthesize
from recontrast.evaluation.baselines import apply_lookup_table
from recontrast.evaluation.held_out import GroundTruth
from recontrast.metrics.segmentation import compute_dice
from recontrast.preprocessing import pipeline
from recontrast.preprocessing.exam import resample_mask
from recontrast.preprocessing.pipeline import preprocess_subject

T1 = Contrast.T1
T2 = Contrast.T2
FLAIR = Contrast.FLAIR


@pytest.fixture(scope="module")
def raw_scans(shared_directory):
    directory = shared_directory / "data/wild/bids/sub-04/ses-1/anat"
    suffixes = {T1: "T1w", T2: "T2w", FLAIR: "FLAIR"}
    return {contrast: load(directory / f"sub-04_ses-1_{suffix}.nii.gz") for contrast, suffix in suffixes.items()}


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def raw_exam(raw_scans, cache_directory):
    return preprocess_subject({T1: raw_scans[T1], T2: raw_scans[T2]}, cache=cache_directory)


def compute_registration_error_mm(actual, expected, brain):
    """Return the maximum displacement over `brain` between the affines of `actual` and `expected`."""
    points = apply_affine(brain.affine, 4 * np.argwhere(brain.data[::4, ::4, ::4]))
    return np.linalg.norm(apply_affine(actual.affine @ np.linalg.inv(expected.affine), points) - points, axis=1).max()


def test_load_scans_treats_blank_placeholder_as_missing(model, t1, baseline_t2):
    blank = t1.with_data(np.zeros(t1.shape))
    synthesis = synthesize(t1=t1, t2=blank, model=model, mark=False)
    assert list(synthesis) == ["t1c", "t2", "flair"]
    assert synthesis.sources == ("t1",)
    assert synthesis.notes == ("T2: it is blank, and was treated as missing",)
    assert np.array_equal(synthesis["t2"].data, baseline_t2.data)
    with pytest.raises(RecontrastError, match="t1: it is blank"):
        synthesize(t1=blank, model=model)


def test_load_scans_ignores_sibling_files(synthesize_t2, t1_file, scans, baseline_t2):
    write_nifti(t1_file.with_name("p01_t2.nii"), np.roll(scans["t2"].data, 9, axis=0) * 50, scans["t2"].affine)
    write_nifti(t1_file.with_name("p01_mask.nii"), np.ones(baseline_t2.shape, np.uint8), baseline_t2.affine)
    assert np.array_equal(synthesize_t2(t1_file).data, baseline_t2.data)


def test_preprocess_subject_loads_scans_and_mask_from_paths(t1, t1_file, tmp_path):
    blank_path = write_nifti(tmp_path / "blank.nii", np.zeros(t1.shape, np.uint8), t1.affine)
    exam = preprocess_subject({T1: t1_file, T2: blank_path}, mask=t1_file)
    assert list(exam.scans) == [T1]
    assert np.array_equal(exam.brains[T1].data, preprocess_subject({T1: t1}, mask=t1).brains[T1].data)


def test_synthesize_raw_t1_uses_cached_mask_and_beats_lookup_table(
    bundled_model, raw_scans, raw_exam, cache_directory, monkeypatch
):
    monkeypatch.setattr(
        pipeline, "predict_brain_logits", lambda head: pytest.fail("the mask was not loaded from the cache")
    )
    synthesis = synthesize(t1=raw_scans[T1], to="t2", model=bundled_model, cache=cache_directory)
    assert np.array_equal(synthesis["t2"].affine, raw_scans[T1].affine)
    assert synthesis.notes == ("the skull was stripped, with a mask from the T1",)
    ground_truth = GroundTruth.from_exam(raw_exam, None)
    model_scores = ground_truth.score(T2, raw_exam.apply_registration(synthesis["t2"]))
    baseline_scores = ground_truth.score(T2, apply_lookup_table(ground_truth.scans[T1], T1, T2))
    assert model_scores["brain"]["psnr"] > baseline_scores["brain"]["psnr"] + 0.5


def test_preprocess_subject_keeps_reference_affine_of_raw_scans(raw_scans, raw_exam, cache_directory):
    assert raw_exam.reference is T2
    assert raw_exam.scans[T2] is raw_scans[T2]
    t1_exam = preprocess_subject({T1: raw_scans[T1], T2: raw_scans[T2]}, reference=T1, cache=cache_directory)
    assert t1_exam.scans[T1] is raw_scans[T1]
    assert np.allclose(*(np.linalg.inv(exam.scans[T1].affine) @ exam.scans[T2].affine for exam in (raw_exam, t1_exam)))


def test_preprocess_subject_strips_raw_flair_without_t1(raw_scans, raw_exam):
    flair = raw_scans[FLAIR]
    flair_exam = preprocess_subject({FLAIR: flair})
    assert compute_dice(resample_mask(raw_exam.mask, flair), resample_mask(flair_exam.mask, flair)) > 0.96


def test_preprocess_subject_rejects_raw_slab_and_permuted_head(raw_scans):
    head = raw_scans[T1]
    with pytest.raises(RecontrastError, match=r"strip.*36 mm.*--mask"):
        preprocess_subject({T1: head.crop(np.s_[0:, 0:, 22:34])})
    with pytest.raises(RecontrastError, match=r"strip.*--mask|does not match the axes"):
        preprocess_subject({T1: head.with_data(head.data.transpose(1, 0, 2)[:, :, ::-1])})


def test_preprocess_subject_registers_partial_thick_slice_flair(brats_paths):
    t1 = load(brats_paths["t1"])
    flair = load(brats_paths["flair"])
    thick_data = flair.data.reshape(240, 240, 31, 5).mean(axis=3)[:, :, 11:]
    expected = Volume(thick_data, flair.affine @ from_matvec(np.diag([1, 1, 5]), [0, 0, 57]))
    exam = preprocess_subject({T1: t1, FLAIR: apply_rigid_transform(expected, (2, 1, 2), (2, -3, 2))})
    assert compute_registration_error_mm(exam.scans[FLAIR], expected, exam.brains[T1]) < 1
    assert exam.reference is T1
    assert list(exam.partial_coverage) == [FLAIR]

    # Voxels outside the FLAIR's coverage must not affect the scores.
    ground_truth = GroundTruth.from_exam(exam, None)
    corrupted_flair = flair.with_data(flair.data * np.where(np.arange(155) < 45, 9, 1))
    expected_scores = ground_truth.score(FLAIR, flair)["volume"]
    assert ground_truth.score(FLAIR, corrupted_flair)["volume"] == pytest.approx(expected_scores, rel=1e-3)
    assert ground_truth.score(T1, t1.with_data(t1.data * (np.arange(155) > 55)))["brain"]["psnr"] > 60


@pytest.mark.parametrize(
    "transform", [{"shift": (2, 0, 0)}, {"degrees": (0, 8, -5), "shift": (6, 0, 9)}, {"shift": (300, 0, 0)}]
)
def test_preprocess_subject_registers_misaligned_affines(scans, transform):
    misaligned = apply_rigid_transform(scans["flair"], **transform)
    exam = preprocess_subject({T1: scans["t1"], FLAIR: misaligned}, reference=T1)
    assert compute_registration_error_mm(exam.scans[FLAIR], scans["flair"], exam.brains[T1]) < 0.5
    assert "FLAIR: it was registered to the T1" in exam.notes[0]


def test_preprocess_subject_registers_motion_on_same_grid(scans):
    shifted = scans["flair"].with_data(ndimage.shift(scans["flair"].data, (0, 0, 4), order=0))
    exam = preprocess_subject({T1: scans["t1"], FLAIR: shifted}, reference=T1)
    expected = apply_rigid_transform(shifted, shift=(0, 0, -6))
    assert compute_registration_error_mm(exam.scans[FLAIR], expected, exam.brains[T1]) < 0.5


@pytest.mark.parametrize("has_mask", [False, True])
def test_preprocess_subject_registers_shifted_scan_with_outline_of_t1(scans, has_mask):
    t1 = scans["t1"]
    shifted = t1.with_data(np.roll(scans["t2"].data, 3, axis=1) * (t1.data > 0))
    exam = preprocess_subject({T1: t1, T2: shifted}, t1 if has_mask else None)
    expected = apply_rigid_transform(shifted, shift=(0, -4.5, 0))
    assert compute_registration_error_mm(exam.scans[T2], expected, exam.brains[T1]) < 0.5


@pytest.mark.parametrize("outline", ["own", "nested", "mask"])
def test_preprocess_subject_rejects_scan_of_different_patient(brats_paths, shared_directory, outline):
    t1 = subsample_volume(load(brats_paths["t1"]))
    t2 = subsample_volume(load(shared_directory / "data/brats/BraTS2021_01478/BraTS2021_01478_t2.nii.gz"))
    t2 = t2.with_data(t2.data * (t1.data > 0)) if outline == "nested" else t2
    with pytest.raises(RecontrastError, match=r"cannot be registered .* same patient's head"):
        preprocess_subject({T1: t1, T2: t2}, t1 if outline == "mask" else None)


def test_preprocess_subject_keeps_affines_of_coregistered_scans(no_extras, brats_paths):
    scans = {contrast: subsample_volume(load(brats_paths[contrast])) for contrast in Contrast}
    exam = preprocess_subject(scans)
    assert exam.scans == scans
    assert exam.notes == ()


@pytest.mark.parametrize(
    ("name", "contrast", "expected_ml"), [("FLAIR.nrrd", "flair", 1100), ("someones_anatomy.nii.gz", "t1", 1950)]
)
def test_synthesize_raw_third_party_file_has_expected_volume(model, shared_directory, name, contrast, expected_ml):
    prediction = synthesize(**{contrast: shared_directory / "data/wild" / name}, to="t2", model=model)["t2"]
    assert np.count_nonzero(prediction.data) * prediction.spacing.prod() / 1000 == pytest.approx(expected_ml, rel=0.15)


@pytest.mark.parametrize("name", ["anatomical_bigendian.nii", "dicom_enhanced_philips_anat.dcm"])
def test_synthesize_rejects_undersized_third_party_file(synthesize_t2, shared_directory, name):
    with pytest.raises(RecontrastError, match=r"implausible size|slab"):
        synthesize_t2(shared_directory / "data/wild" / name)
