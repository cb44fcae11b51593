"""The application of a site calibration: tiles, test-time augmentation, and intensities outside the fitted range."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import STORED_DIRECTORY
from pydantic import ValidationError

from recontrast import Contrast, Model
from recontrast.models.calibration import DirectionCorrection
from recontrast.preprocessing.network_input import build_network_input
from recontrast.preprocessing.pipeline import preprocess_subject

CORRECTION = DirectionCorrection(
    sources=[Contrast.T1],
    target=Contrast.T2,
    ranges={"prediction": (0.4, 1.6), "t1": (0.4, 1.4), "x": (0, 0.5), "y": (-0.6, 0.6), "z": (-0.5, 0.5)}
    | dict.fromkeys(["blur_x", "blur_y", "blur_z"], (-0.2, 0.2)),
    weights={
        "tone": [0.01, 0.2, 0.1, 0.3],
        "mix": [0.1, 0.3, 0.2],
        "blur": [0.2, 0.4, 0.8],
        "shading": [0.1, -0.1, 0.3, 0.2, -0.2, 0.1],
    },
    uncertainty_scale=1.5,
    patient_count=2,
    psnr_before=20,
    psnr_after=21,
    min_gain=1,
)


@pytest.fixture(scope="module")
def network_input(t1):
    return build_network_input(preprocess_subject({Contrast.T1: t1}), multiple=4)


@pytest.fixture(scope="module")
def calibrated_model():
    return Model(STORED_DIRECTORY / "model-3.onnx")


def correct_image(network_input, image):
    corrected = image.copy()
    CORRECTION.apply(network_input, corrected)
    return corrected


def test_predict_calibrated_tiled_equals_untiled(calibrated_model, network_input):
    untiled = calibrated_model.predict(network_input, 100, uncertainty=True)
    assert np.abs(untiled - calibrated_model.predict(network_input, 0.1, uncertainty=True)).max() < 1e-4
    uncalibrated = calibrated_model.run_network(network_input, uncertainty=True)
    image_channel = Contrast.T2.channel
    map_channel = image_channel + len(Contrast)
    scale = calibrated_model.card.get_correction([Contrast.T1], Contrast.T2).uncertainty_scale
    assert scale != 1
    assert np.allclose(untiled[map_channel], scale * uncalibrated[map_channel])
    assert np.abs(untiled[image_channel] - uncalibrated[image_channel]).max() > 0.05
    assert np.array_equal(untiled[Contrast.FLAIR.channel], uncalibrated[Contrast.FLAIR.channel])


@pytest.mark.parametrize(("flip", "shift"), [(True, (3, 3, 3)), (False, (-3, 2, -3))])
def test_apply_commutes_with_augmentation(network_input, flip, shift):
    def augment(image):
        return np.roll(image[:: -1 if flip else 1], shift, (0, 1, 2))

    image = np.random.default_rng(0).uniform(0.2, 2, network_input.images.shape[1:]).astype(np.float32)
    actual = correct_image(network_input.flip_and_shift(flip, shift), augment(image))
    assert np.abs(actual - augment(correct_image(network_input, image))).max() < 1e-5


@pytest.mark.parametrize("location", ["input", "prediction"])
def test_apply_is_constant_beyond_fitted_range(network_input, location):
    centre = tuple(np.rint(-network_input.origin).astype(int))
    lesion = tuple(slice(index - 3, index + 4) for index in centre)
    corrections = []
    for intensity in (1.7, 3, 10):
        images = network_input.images.copy()
        image = images[Contrast.T1.channel].copy()
        (images[Contrast.T1.channel] if location == "input" else image)[lesion] = intensity
        corrections.append((correct_image(replace(network_input, images=images), image) - image)[centre])
    assert corrections == pytest.approx([corrections[0]] * 3, abs=2e-3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"weights": {"mix": [1.0]}}, "needs 3 weights, got 1"), ({"ranges": {}}, "ascending interval")],
)
def test_direction_correction_rejects_inconsistent_fields(fields, message):
    with pytest.raises(ValidationError, match=message):
        DirectionCorrection.model_validate(CORRECTION.model_dump() | fields)
