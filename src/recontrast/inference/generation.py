"""Network inference on a preprocessed exam, with test-time augmentation and blending at partial coverage."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from recontrast.contrast import Contrast
from recontrast.inference.domain_shift import DomainShiftReport, measure_domain_shift
from recontrast.io.header_label import make_label, make_uncertainty_label
from recontrast.models.model import Model
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.network_input import NetworkInput, build_network_input
from recontrast.utils.parallel import choose_thread_count, map_in_threads
from recontrast.volume import BoolArray, FloatArray, Volume

_BLEND_WIDTH_MM = 7
# (left-right flip, shift in voxels). Each changes the phase of the strided convolutions, which decorrelates the errors.
_AUGMENTATIONS = ((True, (3, 3, 3)), (False, (-3, 2, -3)), (True, (-2, -3, 2)))


class GeneratedContrasts(NamedTuple):
    """The synthetic volumes, their uncertainty maps if requested, and the domain shift of the inputs."""

    volumes: dict[Contrast, Volume]
    uncertainty_maps: dict[Contrast, Volume]
    domain_shift: DomainShiftReport


def generate_contrasts(
    model: Model,
    exam: Exam,
    targets: Sequence[Contrast],
    memory_gb: float | None = None,
    *,
    uncertainty: bool = False,
    test_time_augmentation: bool = False,
) -> GeneratedContrasts:
    """Predict `targets` from all scans of `exam`, and resample them to its reference grid."""

    def predict(inputs: NetworkInput) -> FloatArray:
        output = model.predict(inputs, memory_gb, uncertainty=uncertainty)
        if test_time_augmentation:
            for flip, shift in _AUGMENTATIONS:
                augmented = model.predict(inputs.flip_and_shift(flip, shift), memory_gb, uncertainty=uncertainty)
                output += np.roll(augmented, [-offset for offset in shift], (1, 2, 3))[:, :: -1 if flip else 1]
            output /= 1 + len(_AUGMENTATIONS)
        return output

    network_input = build_network_input(exam, model.card.stride)
    prediction = predict(network_input)
    reduced_input = network_input
    for contrast in exam.partial_coverage:  # outside a scan's field of view, blend in a prediction without that scan
        missing_mask = network_input.images.any(axis=0) & (network_input.images[contrast.channel] == 0)
        reduced_input = reduced_input.drop_contrast(contrast)
        prediction += _compute_blend_weights(missing_mask) * (predict(reduced_input) - prediction)
    domain_shift = measure_domain_shift(model.card.data, exam.scans, network_input.intensity_statistics)
    result = GeneratedContrasts({}, {}, domain_shift)
    outputs = map_in_threads(
        lambda target: network_input.restore_outputs(prediction[target.channel :: len(Contrast)]),
        targets,
        choose_thread_count(network_input.brain.data.size),
    )
    for target, (image, *uncertainty_maps) in zip(targets, outputs, strict=True):
        name = f"the synthetic {target.label}"
        result.volumes[target] = replace(image, name=name, label=make_label(target, exam.scans, model.id), notes=())
        if uncertainty_maps:
            result.uncertainty_maps[target] = replace(
                uncertainty_maps[0], name=f"{name}'s error", label=make_uncertainty_label(target), notes=()
            )
    return result


def _compute_blend_weights(missing_mask: BoolArray) -> FloatArray:
    """Return blending weights in [0, 1]: `missing_mask` eroded by 1 voxel, dilated by 7, and box-filtered over 7 mm."""
    region = ndimage.maximum_filter(ndimage.minimum_filter(missing_mask, 3), 2 * _BLEND_WIDTH_MM + 1)
    return ndimage.uniform_filter(region.astype(np.float32), _BLEND_WIDTH_MM)
