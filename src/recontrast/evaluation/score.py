"""The brain, tumour and volume protocols: intensity normalisation and evaluation regions."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recontrast.contrast import Contrast
from recontrast.datasets.filenames import parse_filename
from recontrast.datasets.labels import LabelSchemeSource, load_label_scheme, resolve_label_scheme, standardize_labels
from recontrast.errors import RecontrastError, UsageError
from recontrast.io.reader import VolumeSource, load
from recontrast.metrics.image import (
    SSIM_RADIUS,
    compute_brasyn_scores,
    compute_calibration,
    compute_lesion_contrast,
    compute_mean_gradients,
    compute_region_metrics,
    compute_slice_scores,
    compute_ssim_map,
)
from recontrast.metrics.segmentation import compute_enhancement_scores, get_tumour_regions
from recontrast.provenance.watermark.detection import is_synthetic
from recontrast.utils.parallel import choose_thread_count, map_in_threads
from recontrast.volume import BoolArray, FloatArray, Volume, compute_bounding_box

Scores = dict[str, dict[str, float]]

NORMALIZATION_PERCENTILE = 99.9


class ScoreResult(NamedTuple):
    """The `scores` of one prediction, and each metric's values per axial slice if they were requested."""

    scores: Scores
    slice_scores: dict[str, FloatArray]


def score(
    truth: VolumeSource,
    prediction: VolumeSource,
    seg: VolumeSource | None = None,
    *,
    contrast: Contrast | str | None = None,
    labels: LabelSchemeSource | None = None,
    allow_synthetic: bool = False,
    error: VolumeSource | None = None,
    slices: bool = False,
    brasyn: bool = False,
) -> Scores:
    """Score a synthetic scan against the acquired one.

    Args:
        truth: The acquired scan, skull-stripped. Its positive voxels are the brain.
        prediction: The synthetic scan, on the same grid in any axis order and any intensity scale.
        seg: Tumour labels. They add the `tumour`, `lesion_contrast` and, for T1c, the enhancement scores.
        contrast: The scans' contrast; by default, inferred from the filenames. The lesion is the enhancing
            tumour for T1c, and the whole tumour otherwise.
        labels: The label scheme of `seg`: a name such as `brats2021`, or a `dataset.json`. By default, that of its
            dataset or collection. If it is ambiguous, only the whole tumour is used, with a warning for T1c.
        allow_synthetic: Accept a ground truth that is labelled as synthetic.
        error: The prediction's map of expected absolute error. It adds the `uncertainty` scores.
        slices: Add the paper's slice-wise scores.
        brasyn: Add the BraSyn challenge's SSIM, which needs `seg`.

    Returns:
        For each of `brain`, `tumour`, `volume` and `slices`: `mae`, `pmae`, `rmse`, `psnr`, `pcc` and `ssim`. For
        `lesion_contrast` and `sharpness`: `truth`, `prediction` and their ratio, `kept`. For `brasyn`: `ssim_tumour`
        and `ssim_healthy`. For `uncertainty`: `spearman` and `coverage`. For a T1c, `enhancement`: `dice`, or,
        with at most 1 ml of enhancing tumour, `false_enhancement`: `ml`.
        `left_out` counts the voxels and slices that have no score. An empty region is omitted.
    """
    if brasyn and seg is None:
        raise UsageError("brasyn (--brasyn) requires tumour labels; pass seg (--seg)")
    if labels and seg is None:
        raise UsageError("labels (--labels) names the scheme of the tumour labels; pass seg (--seg)")
    contrast = Contrast.parse(contrast) if contrast else None
    scheme = load_label_scheme(labels) if labels else None
    reference, synthetic, *label_volumes = _load_volumes(truth, prediction, seg, allow_synthetic)
    contrast = contrast or _infer_contrast(reference, synthetic)
    label_volume = next(iter(label_volumes), None)
    if label_volume:
        t1c = reference if contrast is Contrast.T1C else None
        label_volume, scheme = standardize_labels(label_volume, resolve_label_scheme(label_volume, scheme, t1c=t1c))
        if t1c and scheme.warning:
            warnings.warn(f"{label_volume.name}: {scheme.warning}; set labels (--labels)", stacklevel=2)
    return compute_scores(
        reference,
        synthetic,
        label_volume,
        use_enhancing=contrast is Contrast.T1C and scheme is not None and scheme.has_subregions,
        uncertainty_map=None if error is None else load(error),
        slices=slices,
        brasyn=brasyn,
    ).scores


def compute_scores(
    reference: Volume,
    synthetic: Volume,
    seg: Volume | None,
    *,
    use_enhancing: bool,
    uncertainty_map: Volume | None = None,
    slices: bool = False,
    brasyn: bool = False,
) -> ScoreResult:
    """Compute the scores that `score` documents. `seg` is a result of `standardize_labels`.

    With `use_enhancing`, the lesion is the enhancing tumour, and the enhancement scores are added.
    """
    reference = reference.to_canonical()
    label_volumes = [seg] if seg else []
    full_arrays = [reference.data, *(volume.reorient_like(reference).data for volume in (synthetic, *label_volumes))]
    if not (foreground_mask := reference.data > 0).any():
        raise RecontrastError(f"{reference.name}: it has no positive voxel, so there is no brain to score")
    for data in full_arrays[1:]:
        foreground_mask |= data > 0
    bounding_box = compute_bounding_box(foreground_mask, margin=SSIM_RADIUS)
    # Transposed, because volumes are loaded in Fortran order.
    expected, predicted, *labels = (np.array(data[bounding_box].T, order="C") for data in full_arrays)
    brain_mask = expected > 0
    tumour_mask = labels[0] > 0 if labels else np.zeros(expected.shape, bool)
    gain = np.float32(
        _compute_brain_mean(expected, brain_mask, reference.name)
        / _compute_brain_mean(predicted, brain_mask, synthetic.name)
    )
    predicted *= gain

    excluded_counts = {"volume_zeros": foreground_mask.size - int(np.count_nonzero(brain_mask))}
    slice_scores: dict[str, FloatArray] = {}
    if tumour_mask.any():
        excluded_counts["tumour_zeros"] = int(np.count_nonzero(tumour_mask & ~brain_mask))

    def score_regions() -> Scores:
        arrays = _normalize_with_ssim(
            expected, predicted, np.percentile(expected[brain_mask], NORMALIZATION_PERCENTILE)
        )
        region_scores = {
            name: compute_region_metrics(*(data[mask] for data in arrays), peak=1)
            for name, mask in {"brain": brain_mask, "tumour": tumour_mask}.items()
            if mask.any()
        }
        gradients = compute_mean_gradients(arrays[:2], brain_mask, list(reference.spacing[::-1]))
        return region_scores | {"sharpness": _compute_retention(*gradients)}

    def score_volume() -> Scores:
        arrays = _normalize_with_ssim(expected, predicted, expected.max())
        cropped_count = foreground_mask.size - expected.size
        volume_scores = {
            "volume": compute_region_metrics(*(data.ravel() for data in arrays), peak=255, zeros=cropped_count)
        }
        if slices:
            volume_scores["slices"], slice_values, skipped_counts = compute_slice_scores(
                arrays[0].T, arrays[1].T, foreground_mask.shape
            )
            slice_scores.update(slice_values)
            excluded_counts.update(skipped_counts)
        return volume_scores

    region_scores, volume_scores = map_in_threads(
        lambda task: task(), (score_regions, score_volume), choose_thread_count(expected.size)
    )
    sharpness = region_scores.pop("sharpness")
    scores = region_scores | volume_scores
    if tumour_mask.any():
        lesion_mask = get_tumour_regions(labels[0])["enhancing"] if use_enhancing else tumour_mask
        if lesion_mask.any() and (brain_mask & ~tumour_mask).any():
            scores["lesion_contrast"] = _compute_retention(
                *(compute_lesion_contrast(data, brain_mask, lesion_mask, tumour_mask) for data in (expected, predicted))
            )
        if use_enhancing:
            voxel_volume_ml = abs(float(np.linalg.det(reference.affine[:3, :3]))) / 1000
            scores |= compute_enhancement_scores(predicted, brain_mask, tumour_mask, lesion_mask, voxel_volume_ml)
    scores["sharpness"] = sharpness
    if uncertainty_map is not None:
        uncertainty = np.nan_to_num(uncertainty_map.reorient_like(reference).data[bounding_box].T[brain_mask])
        absolute_error = np.abs(expected[brain_mask] - predicted[brain_mask])
        scores["uncertainty"] = compute_calibration(absolute_error, gain * uncertainty)
    if brasyn and seg:
        scores["brasyn"] = compute_brasyn_scores(full_arrays[0], full_arrays[1], full_arrays[2] > 0)
    return ScoreResult(scores | {"left_out": dict(excluded_counts)}, slice_scores)


def _load_volumes(
    truth: VolumeSource, prediction: VolumeSource, seg: VolumeSource | None, allow_synthetic: bool
) -> list[Volume]:
    """Load `truth`, `prediction`, and `seg` if it is not None, concurrently."""
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(load, source) for source in (prediction, seg) if source is not None]
        reference = load(truth)
        if not allow_synthetic and is_synthetic(reference):
            raise RecontrastError(
                f"{reference.name}: the ground truth is itself synthetic; "
                "pass the acquired scan as the first argument, or use --allow-synthetic"
            )
        return [reference, *(future.result() for future in futures)]


def _compute_brain_mean(data: FloatArray, brain_mask: BoolArray, name: str) -> float:
    """Return the mean of `data` in `brain_mask`, and set the non-finite voxels outside it to 0 in place."""
    mean = float(data[brain_mask].mean(dtype=np.float64))
    if not 0 < mean < math.inf:
        raise RecontrastError(
            f"{name}: it is blank, negative, NaN or infinite inside the brain; expected a positive mean, got {mean:g}"
        )
    data[~np.isfinite(data)] = 0
    return mean


def _normalize_with_ssim(
    expected: FloatArray, predicted: FloatArray, intensity_max: np.floating
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Divide both arrays by `intensity_max` and clip them to [0, 1]. Return them and their SSIM map."""
    expected, predicted = (np.clip(data / np.float32(intensity_max), 0, 1) for data in (expected, predicted))
    return expected, predicted, compute_ssim_map(expected, predicted)


def _compute_retention(expected: float, predicted: float) -> dict[str, float]:
    return {"truth": expected, "prediction": predicted, "kept": predicted / expected if expected else math.nan}


def _infer_contrast(*volumes: Volume) -> Contrast | None:
    """Return the first contrast that the filename of one of `volumes` contains."""
    kinds = (parse_filename(Path(volume.name).name).kind for volume in volumes)
    return next((kind for kind in kinds if isinstance(kind, Contrast)), None)
