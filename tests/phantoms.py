"""A head phantom from the bundled template. It needs only the core install, so the wheel checks use it too."""

from importlib.resources import files

import numpy as np
from scipy import ndimage

import recontrast

_LAYER_DEPTHS_MM = (0, 2, 3, 7, 8, 12, 14)  # fluid, bone, then scalp, outwards from the brain
_LAYER_INTENSITIES = (0.3, 0.25, 0.1, 0.12, 1.0, 1.3, 0)  # in brain means


def make_head_phantom():
    """Return the template T1 at 2 mm inside a skull and a scalp, with noise, and its brain mask."""
    template = recontrast.load(str(files("recontrast") / "data" / "icbm152_2009a_t1.nii.gz"))
    brain = np.pad(template.data[::2, ::2, ::2], 6)
    mask = ndimage.binary_fill_holes(brain > 0)
    depth_mm = ndimage.distance_transform_edt(~ndimage.binary_closing(mask, iterations=4), 2)
    surroundings = np.interp(depth_mm, _LAYER_DEPTHS_MM, _LAYER_INTENSITIES)
    noise = np.random.default_rng(0).normal(0, 0.02, brain.shape)
    head = np.abs(np.where(mask, brain / brain[mask].mean(), surroundings) + noise)
    affine = np.diag([2.0, 2, 2, 1])
    return recontrast.Volume(100 * head, affine, "phantom"), recontrast.Volume(mask, affine)
