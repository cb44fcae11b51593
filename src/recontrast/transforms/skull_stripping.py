"""Skull stripping with the bundled network, and the checks that its result is a brain."""

import numpy as np
from scipy import ndimage

from recontrast.errors import RecontrastError
from recontrast.runtime import open_bundled_session, run_session
from recontrast.transforms.intensity import keep_largest_components
from recontrast.transforms.pose import MAX_BRAIN_RESIDUAL_MM, estimate_pose
from recontrast.transforms.resample import compute_isotropic_grid, resample_volume
from recontrast.volume import FloatArray, Volume, compute_bounding_box

_NETWORK_STRIDE = 16
_MASK_SPACING_MM = 1.0
_MIN_FIELD_OF_VIEW_MM = 90
_BRAIN_VOLUME_RANGE_ML = (700, 2300)
_MAX_LOGIT = 4.0  # larger magnitudes would move the interpolated boundary
_CERTAIN_LOGIT = 2.2  # a probability of 0.9
_MAX_UNCERTAIN_FRACTION = 0.5  # of the brain's volume


def predict_brain_logits(head: Volume) -> FloatArray:
    """Return the logit that each voxel of `head`, a result of `resample_to_coarse_grid`, is brain."""
    if (field_of_view_mm := (head.shape * head.spacing).min()) < _MIN_FIELD_OF_VIEW_MM:
        raise _build_error(head, f"it is a slab of {field_of_view_mm:.0f} mm, expected {_MIN_FIELD_OF_VIEW_MM} or more")
    padding = [-size % _NETWORK_STRIDE for size in head.shape]
    image = np.pad(head.data, [(count // 2, count - count // 2) for count in padding])
    [logits] = run_session(open_bundled_session("stripper.onnx"), ["logits"], {"image": image[None, None]})
    box = (slice(count // 2, count // 2 + size) for count, size in zip(padding, head.shape, strict=True))
    return logits[0, 0][tuple(box)].clip(-_MAX_LOGIT, _MAX_LOGIT)


def build_brain_mask(logits: Volume) -> Volume:
    """Return the brain in `logits` as one connected mask without holes, on a 1 mm grid around it.

    Raises:
        RecontrastError: The mask does not have a brain's volume or shape, or its boundary is uncertain.
    """
    components, component_count = ndimage.label(logits.data > 0)
    if not component_count:
        raise _build_error(logits, "no brain was found")
    largest = components == np.bincount(components[components > 0]).argmax()
    if np.count_nonzero(np.abs(logits.data) < _CERTAIN_LOGIT) > _MAX_UNCERTAIN_FRACTION * np.count_nonzero(largest):
        raise _build_error(logits, "the brain's boundary is uncertain")

    # Offset so that the resampler's fill value of 0 means background.
    scores = logits.with_data(np.where(largest | (components == 0), logits.data + _MAX_LOGIT, 0))
    scores = scores.crop(compute_bounding_box(largest, margin=2))
    shape, affine = compute_isotropic_grid(scores, _MASK_SPACING_MM, margin=0)
    brain = keep_largest_components(resample_volume(scores, shape, affine) > _MAX_LOGIT)
    mask = Volume(brain.astype(np.float32), affine, logits.name)

    low, high = _BRAIN_VOLUME_RANGE_ML
    if not low <= (volume_ml := np.count_nonzero(mask.data) * mask.spacing.prod() / 1000) <= high:
        raise _build_error(logits, f"{volume_ml:.0f} ml of brain, expected {low} to {high}; check the voxel size too")
    if estimate_pose(mask).residual_mm > MAX_BRAIN_RESIDUAL_MM:
        raise _build_error(logits, "the mask does not have a brain's shape")
    return mask


def _build_error(head: Volume, cause: str) -> RecontrastError:
    return RecontrastError(f"{head.name}: skull stripping failed ({cause}); give a brain mask with --mask")
