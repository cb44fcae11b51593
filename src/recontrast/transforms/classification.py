"""The bundled classifier, which tells a scan's contrast and orientation from its voxels."""

from dataclasses import dataclass

import numpy as np

from recontrast.contrast import Contrast
from recontrast.runtime import open_bundled_session, run_session
from recontrast.transforms.coarse_grid import resample_to_coarse_grid
from recontrast.volume import FloatArray, Volume

_CUBE_SIZE = 96
_SLAB_THICKNESS = 4
_SLAB_STARTS = range(22, 71, 6)  # nine slabs along each axis of the cube, up to 48 mm from its centre
_MIN_SLAB_WEIGHT = 0.2  # a slab's foreground area, as a fraction of the largest along its axis
_OUTPUT_NAMES = ("contrast", "view", "ghosting")


@dataclass(frozen=True)
class Classification:
    """The classifier's probabilities for one scan.

    Attributes:
        contrasts: For each contrast, the probability that the scan is of it.
        other: That it is none of the four: a label map, a mask, proton density, a field map, CT or noise.
        correct_axes: That superior and anterior are where the affine says. A left-right flip is not detectable.
        ghosting: That it has heavy motion ghosting.
    """

    contrasts: dict[Contrast, float]
    other: float
    correct_axes: float
    ghosting: float


def classify_scan(scan: Volume) -> Classification:
    """Classify `scan`, with or without its skull, in any orientation, voxel size and intensity scale.

    A 2D network sees sagittal, coronal and axial slabs. Their logits are averaged, weighted by foreground area.
    """
    cube = _crop_centered_cube(resample_to_coarse_grid(scan).data)
    slabs = np.array(
        [np.moveaxis(cube, axis, 2)[:, :, i : i + _SLAB_THICKNESS] for axis in range(3) for i in _SLAB_STARTS]
    )
    weights = (slabs >= cube.mean()).mean(axis=(1, 2, 3)).reshape(3, -1) + 1e-9
    weights *= weights >= _MIN_SLAB_WEIGHT * weights.max(axis=1, keepdims=True)
    outputs = run_session(open_bundled_session("classifier.onnx"), _OUTPUT_NAMES, {"image": slabs[:, None]})
    class_logits, view_logits, ghosting_logits = (logits.reshape(*weights.shape, -1) for logits in outputs)
    classes = _softmax(np.average(class_logits, axis=(0, 1), weights=weights)).tolist()
    ghosting_logit = np.average(ghosting_logits[..., 0], weights=weights)
    views = [_softmax(np.average(view_logits[axis], axis=0, weights=weights[axis]))[axis] for axis in range(3)]
    return Classification(
        contrasts=dict(zip(Contrast, classes, strict=False)),
        other=classes[-1],
        correct_axes=float(min(views)),
        ghosting=float(_softmax(np.array([0, ghosting_logit]))[1]),
    )


def _softmax(logits: FloatArray) -> FloatArray:
    """Return the probabilities of `logits`. Importing `scipy.special` would take longer than the classification."""
    exponentials = np.exp(logits - logits.max())
    return exponentials / exponentials.sum()


def _crop_centered_cube(image: FloatArray) -> FloatArray:
    """Crop or zero-pad `image` to the network's cube, around the centroid of its voxels that exceed the mean."""
    foreground = image >= image.mean()
    cube = np.zeros((_CUBE_SIZE,) * 3, np.float32)
    source_box, cube_box = [], []
    for other_axes in ((1, 2), (0, 2), (0, 1)):
        counts = foreground.sum(other_axes)
        start = round(counts @ np.arange(len(counts)) / max(counts.sum(), 1)) - _CUBE_SIZE // 2
        source_box.append(slice(max(start, 0), min(start + _CUBE_SIZE, len(counts))))
        cube_box.append(slice(source_box[-1].start - start, source_box[-1].stop - start))
    cube[*cube_box] = image[*source_box]
    return cube
