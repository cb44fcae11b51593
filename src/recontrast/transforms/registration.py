"""Rigid registration of two scans of one head, with SimpleITK."""

from collections.abc import Callable
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from scipy import ndimage

from recontrast.errors import translate_memory_errors
from recontrast.io.itk import RAS_TO_LPS, to_itk
from recontrast.transforms.resample import compute_isotropic_grid, resample_brain, threshold_brain_fraction
from recontrast.volume import Volume

INITIALIZATIONS = ("near", "far", "centres")
"""The strategies to try, in order: fine levels only, all levels, and all levels after aligning the centroids."""

# A level is (spacing in mm, whether the outline contributes, sample count). The outline widens the capture range, but
# biases the final result: the edge of a mask or of a field of view does not move with the anatomy.
_COARSE_LEVELS = ((5.0, True, 10_000),)
_FINE_LEVELS = ((3.0, False, 20_000), (1.5, False, 100_000))
_BIAS_FIELD_SIGMA_MM = 6.0


def register_rigid(
    moving: Volume,
    fixed: Volume,
    initialization: str = "near",
    is_plausible: Callable[[NDArray[np.float64]], bool] | None = None,
) -> NDArray[np.float64]:
    """Return the 4×4 world transform that aligns `moving` with `fixed`, or NaNs if the registration fails.

    Args:
        moving: A scan with or without the skull, in canonical orientation and with a background of 0.
        fixed: A skull-stripped scan, in canonical orientation and with a background of 0.
        initialization: One of `INITIALIZATIONS`.
        is_plausible: A test of the transform before the finest and slowest level. If false, the registration fails.
    """
    import SimpleITK as sitk

    centroid = _compute_centroid(fixed)
    transform = sitk.Euler3DTransform((RAS_TO_LPS[:3, :3] @ centroid).tolist())
    if initialization == "centres":
        transform.SetTranslation((RAS_TO_LPS[:3, :3] @ (_compute_centroid(moving) - centroid)).tolist())
    levels = _FINE_LEVELS if initialization == "near" else _COARSE_LEVELS + _FINE_LEVELS
    for spacing, use_outline, sample_count in levels:
        if is_plausible and spacing == levels[-1][0] and not is_plausible(_to_world_matrix(transform)):
            return np.full((4, 4), np.nan)
        fixed_image, fixed_mask = _build_pyramid_level(fixed, spacing, use_outline)
        moving_image, moving_mask = _build_pyramid_level(moving, spacing, use_outline)
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(min(2 * sample_count / fixed_image.GetNumberOfPixels(), 1), seed=1)
        if not use_outline:
            method.SetMetricFixedMask(fixed_mask)
            method.SetMetricMovingMask(moving_mask)
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(spacing / 2, spacing / 100, 100, 0.6, 1e-8)
        method.SetOptimizerScales([50**2] * 3 + [1] * 3)  # a rotation of 1/50 rad displaces the cortex by 1 mm
        method.SetInitialTransform(transform, inPlace=True)
        method.SetNumberOfWorkUnits(1)  # otherwise the result depends on the core count
        try:
            with translate_memory_errors():  # an allocation failure must not be cached as a failed registration
                method.Execute(fixed_image, moving_image)
        except RuntimeError:
            return np.full((4, 4), np.nan)
    return _to_world_matrix(transform)


def _to_world_matrix(transform: Any) -> NDArray[np.float64]:
    """Convert an ITK `transform` from fixed to moving LPS coordinates to a matrix from moving to fixed RAS."""
    fixed_to_moving = from_matvec(np.reshape(transform.GetMatrix(), (3, 3)), transform.TransformPoint((0, 0, 0)))
    return RAS_TO_LPS @ np.linalg.inv(fixed_to_moving) @ RAS_TO_LPS


def _build_pyramid_level(scan: Volume, spacing: float, use_outline: bool) -> tuple[Any, Any]:
    """Resample `scan` to `spacing` and return an ITK image and mask. Remove the bias field unless `use_outline`."""
    shape, affine = compute_isotropic_grid(scan, spacing, margin=2)
    values, brain_fraction = resample_brain(scan, shape, affine)
    if use_outline:
        intensity_max = np.percentile(values[threshold_brain_fraction(brain_fraction)], 99.5)
        values = np.clip(values * brain_fraction, 0, intensity_max)
    else:
        smoothed_values = ndimage.gaussian_filter(values * brain_fraction, _BIAS_FIELD_SIGMA_MM / spacing)
        smoothed_weights = ndimage.gaussian_filter(brain_fraction, _BIAS_FIELD_SIGMA_MM / spacing)
        values = np.clip(values * smoothed_weights / np.maximum(smoothed_values, 1e-3), 0.3, 1.8)
    return to_itk(Volume(values, affine)), to_itk(Volume(brain_fraction, affine)) > 0.9


def _compute_centroid(scan: Volume) -> NDArray[np.float64]:
    """Return the world coordinates of the centroid of the voxels above half of the mean foreground intensity."""
    subsampled = scan.data[::2, ::2, ::2]
    foreground = subsampled >= 0.5 * subsampled[subsampled > 0].mean()
    return apply_affine(scan.affine, 2 * np.argwhere(foreground).mean(axis=0))
