"""Scores against scikit-image, the reference script and analytic values."""

import json
import math
import runpy

import nibabel as nib
import numpy as np
import pytest
from helpers import write_nifti
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from skimage import metrics

from recontrast import RecontrastError, Volume, load, score, ssim
from recontrast.metrics.image import compute_ssim_map
from recontrast.metrics.segmentation import compute_dice, compute_hd95

IDENTITY = np.eye(4)
GAUSSIAN_SSIM_OPTIONS = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}


def compute_reference_ssim(a, b):
    _, ssim_map = metrics.structural_similarity(
        np.pad(a, 6), np.pad(b, 6), data_range=1, full=True, **GAUSSIAN_SSIM_OPTIONS
    )
    return ssim_map[(slice(6, -6),) * a.ndim]


def make_case(seed=0, shape=(40, 44, 36)):
    """Return a ground truth, a prediction that extends beyond it, and labels with oedema around an enhancing core."""
    rng = np.random.default_rng(seed)
    reference, prediction, seg = np.zeros((3, *shape), np.float32)
    texture = 1 + 3 * np.abs(ndimage.gaussian_filter(rng.normal(size=shape), 1))
    reference[:25, 8:30, 9:27] = 300 * texture[:25, 8:30, 9:27]
    prediction[:27, 7:30, 9:28] = (texture + rng.normal(0, 0.1, shape))[:27, 7:30, 9:28]
    seg[8:18, 12:22, 12:22] = 2
    seg[11:15, 15:19, 15:19] = 4
    reference[seg == 4] *= 2
    return reference, prediction, seg


def score_arrays(*arrays, **options):
    return score(*(Volume(array, IDENTITY) for array in arrays), **options)


@given(seed=st.integers(0, 2**16), shape=st.tuples(st.integers(2, 70), st.integers(2, 40), st.integers(2, 12)))
def test_compute_ssim_map_matches_scikit_image(seed, shape):
    a, b = np.random.default_rng(seed).random((2, *shape), np.float32)
    assert np.abs(compute_ssim_map(a, b) - compute_reference_ssim(a, b)).max() < 1e-4


@pytest.mark.parametrize("region", ["brain", "tumour", "volume"])
def test_score_protocols_match_reference_libraries(region):
    reference, prediction, seg = make_case()
    actual = score_arrays(reference, prediction, seg)[region]
    brain = reference > 0
    intensity_max, peak = (reference.max(), 255) if region == "volume" else (np.percentile(reference[brain], 99.9), 1)
    a, b = (
        np.clip(v / intensity_max, 0, 1)
        for v in (reference, prediction * reference[brain].mean() / prediction[brain].mean())
    )
    region_mask = {"brain": brain, "tumour": seg > 0, "volume": reference > -1}[region]
    ssim = compute_reference_ssim(a, b)[region_mask].mean()
    a = a[region_mask].astype(float)
    b = b[region_mask].astype(float)
    assert actual == pytest.approx(
        {
            "mae": peak * np.abs(a - b).mean(),
            "pmae": 100 * np.abs(1 - b[a > 0] / a[a > 0]).mean(),
            "rmse": peak * math.sqrt(metrics.mean_squared_error(a, b)),
            "psnr": metrics.peak_signal_noise_ratio(a, b, data_range=1),
            "pcc": stats.pearsonr(a, b).statistic,
            "ssim": ssim,
        },
        abs=1e-4,
    )


def test_score_matches_reference_script_on_real_pair(run_cli, shared_directory, brats_paths):
    reference_script = runpy.run_path(str(shared_directory / "tools" / "yardstick.py"))
    reference, prediction, seg = (reference_script["read"](brats_paths[name]) for name in ("t1c", "t1", "seg"))
    actual = json.loads(
        run_cli("score", brats_paths["t1c"], brats_paths["t1"], "--seg", brats_paths["seg"], "--json").stdout
    )
    for region, expected in reference_script["score"](reference, prediction, seg > 0).items():
        assert actual[region] == pytest.approx(expected, abs=1e-4)
    for key, data in (("truth", reference), ("prediction", prediction)):
        expected = reference_script["lesion_contrast"](data, reference > 0, seg == 4, seg > 0)
        assert actual["lesion_contrast"][key] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("enhancing", [3, 4])
def test_score_selects_lesion_region_by_contrast(enhancing):
    reference = np.ones((10, 10, 10))
    seg = np.zeros((10, 10, 10))
    seg[0] = 2
    seg[1] = enhancing
    reference[1] = 3
    prediction = np.where(seg == enhancing, 2, 1)
    labels = {3: "brats2023", 4: "brats2021"}[enhancing]
    t1c, t2 = (
        score_arrays(reference, prediction, seg, contrast=name, labels=labels)["lesion_contrast"]
        for name in ("t1c", "t2")
    )
    assert t1c == pytest.approx({"truth": 2 / 1.2, "prediction": 1 / 1.1, "kept": 1.2 / 2.2})
    assert t2 == pytest.approx({"truth": 1 / 1.2, "prediction": 0.5 / 1.1, "kept": 1.2 / 2.2})


@pytest.mark.parametrize(
    ("labels", "oedema", "necrosis", "enhancing"),
    [("brats2015", 2, 3, 4), ("brats2024", 2, 1, 3), ("brats-ped2024", 4, 3, 1), ("decathlon", 1, 2, 3)],
)
def test_score_is_invariant_to_label_scheme(labels, oedema, necrosis, enhancing):
    reference, prediction, seg = make_case()
    seg[8:10, 12:22, 12:22] = 1
    expected = score_arrays(reference, prediction, seg, contrast="t1c", labels="brats2021")
    converted = np.array([0, necrosis, oedema, 0, enhancing])[seg.astype(int)]
    if labels == "brats2024":
        converted[20:24, 12:22, 12:22] = 4  # a resection cavity
    assert score_arrays(reference, prediction, converted, contrast="t1c", labels=labels) == expected


def test_score_measures_enhancing_volume_in_millilitres():
    reference, _, seg = make_case()
    prediction = (reference > 0) * np.where(seg > 0, 2.0, 1)
    scores = {
        spacing: score(
            *(Volume(data, np.diag([spacing] * 3 + [1])) for data in (reference, prediction, seg)),
            contrast="t1c",
            labels="brats2021",
        )
        for spacing in (2, 3)
    }
    false_count = np.count_nonzero((ndimage.distance_transform_cdt(seg != 4, "taxicab") > 3) & (prediction == 2))
    assert scores[2]["false_enhancement"] == {"ml": pytest.approx(0.008 * false_count)}
    assert scores[3]["enhancement"] == {"dice": pytest.approx(2 * 64 / (64 + np.count_nonzero(prediction == 2)))}
    assert "enhancement" not in scores[2]
    assert "false_enhancement" not in scores[3]


def test_score_command_uses_whole_tumour_and_warns_for_unknown_scheme(run_cli, tmp_path):
    names = ("p_t1ce.nii", "prediction.nii", "seg.nii")
    paths = [write_nifti(tmp_path / name, data, IDENTITY) for name, data in zip(names, make_case(), strict=True)]
    result = run_cli("score", *paths[:2], "--seg", paths[2], "--json")
    assert "only the whole tumour is used, because the label scheme is unknown; set labels" in result.stderr
    assert json.loads(result.stdout) == score(*paths, contrast="t2")
    assert run_cli("score", *paths[:2], "--seg", paths[2], "--labels", "brats").exit_code == 2


def test_score_omits_empty_regions():
    reference, prediction, seg = make_case()
    assert list(score_arrays(reference, prediction, 0 * seg)) == ["brain", "volume", "sharpness", "left_out"]
    assert {"tumour", "lesion_contrast"} & set(
        score_arrays(reference, prediction, seg == 2, contrast="t1c", labels="brats2021")
    ) == {"tumour"}


def test_score_is_invariant_to_padding_gain_orientation_and_nan_background():
    reference, prediction, seg = make_case()
    expected = score_arrays(reference, prediction, seg)
    reoriented = nib.Nifti1Image(prediction, IDENTITY).as_reoriented([[2, -1], [0, 1], [1, -1]])
    for scores in (
        score_arrays(*(np.pad(array, 9) for array in (reference, prediction, seg))),
        score_arrays(reference * 1e-3, prediction * 1e4, seg),
        score_arrays(*(np.where(array > 0, array, np.nan) for array in (reference, prediction, seg))),
        score(Volume(reference, IDENTITY), Volume(reoriented.get_fdata(), reoriented.affine), Volume(seg, IDENTITY)),
    ):
        for region in ("brain", "tumour", "lesion_contrast", "sharpness"):
            assert scores[region] == pytest.approx(expected[region], abs=1e-4)


def test_score_is_robust_to_outlier_voxel():
    reference, prediction, _ = make_case()
    expected = score_arrays(reference, prediction)["brain"]["psnr"]
    prediction[5, 12, 12] *= 30
    assert score_arrays(reference, prediction)["brain"]["psnr"] == pytest.approx(expected, abs=0.2)


def test_score_rejects_invalid_volumes():
    reference, prediction, _ = make_case()
    shifted_affine = nib.affines.from_matvec(np.eye(3), [2, 0, 0])
    for invalid_volume, expected_message in (
        (Volume(prediction[1:], IDENTITY, "bad"), "not on the grid"),
        (Volume(prediction, shifted_affine, "bad"), "not on the grid"),
        (Volume(0 * prediction, IDENTITY, "bad"), "blank"),
        (Volume(np.where(reference > 500, np.nan, prediction), IDENTITY, "bad"), "NaN"),
    ):
        with pytest.raises(RecontrastError, match=f"bad: .*{expected_message}"):
            score(Volume(reference, IDENTITY), invalid_volume)
    with pytest.raises(RecontrastError, match="no brain to score"):
        score_arrays(0 * reference, prediction)


def test_score_command_prints_table_and_infers_contrast(run_cli, tmp_path):
    names = ("p_t1ce.nii", "prediction.nii", "seg.nii")
    reference, prediction, seg = (
        write_nifti(tmp_path / name, data, IDENTITY) for name, data in zip(names, make_case(), strict=True)
    )
    expected = score(load(reference), load(prediction), seg, contrast="t1c", labels="brats2021")
    header, brain, _, _, slices, lesion, *rest = run_cli(
        "score", reference, prediction, "--seg", seg, "--labels", "brats2021", "--slices", "--brasyn"
    ).stdout.splitlines()
    assert [line.split()[0] for line in (slices, *rest)] == ["slices", "false", "sharpness:", "brasyn:", "left"]
    assert header.split() == ["MAE", "PMAE", "RMSE", "PSNR", "PCC", "SSIM"]
    assert [float(cell) for cell in brain.split()[1:]] == pytest.approx(list(expected["brain"].values()), abs=1e-4)
    assert f"{expected['lesion_contrast']['truth']:.3f} in the truth" in lesion


@given(
    seed=st.integers(0, 2**16),
    shape=st.lists(st.integers(11, 45), min_size=2, max_size=3),
    blank=st.integers(0, 40),
    order=st.sampled_from("CF"),
)
def test_ssim_matches_scikit_image(seed, shape, blank, order):
    a, b = np.random.default_rng(seed).integers(0, 256, (2, *shape), np.uint8)
    a[:blank] = b[:blank] = 0
    expected = metrics.structural_similarity(a, b, data_range=255, **GAUSSIAN_SSIM_OPTIONS)
    assert ssim(np.asarray(a, order=order), b, 255) == pytest.approx(expected, abs=1e-5)


def test_score_sharpness_detects_blur_and_ignores_brain_boundary():
    reference, _, _ = make_case()
    brain = reference > 0
    spacing = (1, 2, 3)
    blurred = ndimage.gaussian_filter(reference, 1) / np.maximum(ndimage.gaussian_filter(1.0 * brain, 1), 1e-3) * brain
    actual = score(*(Volume(data, np.diag([*spacing, 1])) for data in (reference, blurred)))["sharpness"]
    intensity_max = np.percentile(reference[brain], 99.9)
    eroded_mask = ndimage.binary_erosion(brain)
    for key, data in (("truth", reference), ("prediction", blurred * reference.sum() / blurred.sum())):
        magnitude = np.linalg.norm(np.gradient(np.minimum(data / intensity_max, 1), *spacing), axis=0)
        assert actual[key] == pytest.approx(magnitude[eroded_mask].mean(), rel=1e-4)
    assert actual["kept"] < 0.8
    assert score_arrays(reference, brain)["sharpness"]["kept"] == 0


def test_score_slices_excludes_and_counts_empty_slices():
    reference, prediction, _ = make_case()
    prediction[:, :, 12] = 0  # a slice without a correlation
    scores = score_arrays(reference, prediction, slices=True)
    a, b = (
        np.clip(v / reference.max(), 0, 1)
        for v in (reference, prediction * reference.sum() / prediction[reference > 0].sum())
    )
    pairs = [(a[..., z], b[..., z]) for z in range(9, 27)]
    expected = {
        "psnr": np.mean([metrics.peak_signal_noise_ratio(x, y, data_range=1) for x, y in pairs]),
        "ssim": np.mean([compute_reference_ssim(x, y).mean() for x, y in pairs]),
        "mae": np.mean([255 * np.abs(x - y).mean() for x, y in pairs]),
        "pcc": np.mean([stats.pearsonr(x.ravel(), y.ravel()).statistic for x, y in pairs if y.any()]),
    }
    assert {name: scores["slices"][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert (scores["left_out"]["empty_slices"], scores["left_out"]["undefined_slice_scores"]) == (18, 1)
    padded_scores = score_arrays(
        *(np.pad(array, [(0, 0), (0, 0), (7, 7)]) for array in (reference, prediction)), slices=True
    )
    assert padded_scores["slices"] == pytest.approx(scores["slices"], abs=1e-5)


def test_score_pmae_excludes_and_counts_zero_voxels():
    reference, _, seg = make_case()
    reference[8:10, 12:22, 12:22] = 0
    scores = score_arrays(reference, np.where(reference > 0, reference, 50 * (seg > 0)), seg)
    assert scores["tumour"]["pmae"] == scores["volume"]["pmae"] == pytest.approx(0, abs=1e-4)
    assert scores["tumour"]["mae"] > 0
    assert scores["left_out"] == {"tumour_zeros": 200, "volume_zeros": np.count_nonzero(reference == 0)}


def test_score_brasyn_normalizes_volumes_separately():
    reference, prediction, seg = make_case()
    a, b = (np.interp(v, np.percentile(v, [0.5, 99.5]), [0, 1]) for v in (reference, prediction))
    masks = {"ssim_tumour": seg > 0, "ssim_healthy": seg == 0}
    expected = {name: compute_reference_ssim(a * mask, b * mask).mean() for name, mask in masks.items()}
    assert score_arrays(reference, prediction, seg, brasyn=True)["brasyn"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(RecontrastError, match="requires tumour labels"):
        score_arrays(reference, prediction, brasyn=True)


@pytest.mark.parametrize(
    ("seed", "expected_dice", "expected_hd95"), [(0, 0.703944, 3.60555), (1, 0.539334, 10.94618), (2, 0.764001, 4.0)]
)
def test_compute_dice_and_hd95_match_monai(seed, expected_dice, expected_hd95):
    """The expected values are from MONAI 1.6.2's `compute_dice` and `compute_hausdorff_distance`."""
    a, b = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 30, 26, 22)), (1, 3, 3, 3)) > 0.02
    spacing = [1.0, 0.5, 3.0]
    assert compute_dice(a, b) == pytest.approx(expected_dice, abs=1e-5)
    assert compute_hd95(a, b, spacing) == pytest.approx(expected_hd95, abs=1e-4)
    empty_mask = a & ~a
    assert compute_dice(a, empty_mask) == 0
    assert np.isnan([compute_dice(empty_mask, empty_mask), compute_hd95(a, empty_mask, spacing)]).all()
