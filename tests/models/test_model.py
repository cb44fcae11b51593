"""Tiled prediction, its memory handling, and the absence of checkerboard artefacts."""

import numpy as np
import pytest
from helpers import make_sphere

from recontrast import Contrast, synthesize
from recontrast.errors import OutOfMemoryError
from recontrast.models import model as model_module
from recontrast.models.tiling import plan_tiles
from recontrast.preprocessing.network_input import build_network_input
from recontrast.preprocessing.pipeline import preprocess_subject


@pytest.mark.parametrize(
    ("fixture_name", "memory_gb"), [("model", 0.1), ("model_with_heads", 0.1), ("bundled_model", 0.33)]
)
def test_predict_tiled_equals_untiled(request, monkeypatch, t1, fixture_name, memory_gb):
    model = request.getfixturevalue(fixture_name)
    plans = []

    def record_plan(*args, **kwargs):
        plans.append(plan_tiles(*args, **kwargs))
        return plans[-1]

    monkeypatch.setattr(model_module, "plan_tiles", record_plan)
    network_input = build_network_input(preprocess_subject({Contrast.T1: t1}), multiple=model.card.stride)
    untiled = model.predict(network_input, 100, uncertainty=model.card.architecture.heads)
    tiled = model.predict(network_input, memory_gb, uncertainty=model.card.architecture.heads)
    assert len(plans[0]) == 1 < len(plans[1])
    assert np.abs(untiled - tiled).max() < 1e-4


def test_predict_shrinks_tiles_after_allocation_failure(monkeypatch, model, t1):
    network_input = build_network_input(preprocess_subject({Contrast.T1: t1}), multiple=model.card.stride)
    expected = model.predict(network_input)
    original_run = model._session.run

    def run_with_memory_limit(output_names, inputs, options):
        if inputs["images"].size > network_input.images.size / 2:
            raise RuntimeError("Failed to allocate memory for requested buffer of size 61046784")
        return original_run(output_names, inputs, options)

    monkeypatch.setattr(model._session, "run", run_with_memory_limit)
    assert np.abs(model.predict(network_input) - expected).max() < 1e-4


def test_predict_raises_if_smallest_tile_exceeds_budget(synthesize_t2, t1):
    with pytest.raises(OutOfMemoryError, match="too little memory"):
        synthesize_t2(t1, memory_gb=1e-4)


def test_predict_smooth_phantom_has_no_checkerboard_artefact(bundled_model):
    affine = np.eye(4)
    affine[:3, 3] = -63.5
    phantom, _ = make_sphere((128, 128, 128), affine, 60)
    window = np.hanning(64)
    window = window[:, None, None] * window[:, None] * window
    for prediction in synthesize(t1=phantom, model=bundled_model, allow="contrast").values():
        interior = prediction.data[32:96, 32:96, 32:96]
        spectrum = np.abs(np.fft.fftn((interior - interior.mean()) * window)) / window.sum()
        periodic_amplitudes = spectrum[::16, ::16, ::16].ravel()[1:]  # periods of 2 and 4 voxels
        assert periodic_amplitudes.max() < 2e-4 * interior.mean()
