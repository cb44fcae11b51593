"""The bundled contrast classifier."""

import numpy as np
import pytest

from recontrast import Contrast, load
from recontrast.transforms.classification import classify_scan


@pytest.mark.parametrize("slices", [slice(0, None), slice(80, None)])
def test_classify_scan_recognises_whole_and_partial_t1(template, slices):
    classification = classify_scan(template.crop((slice(0, None), slice(0, None), slices)))
    assert classification.contrasts[Contrast.T1] > 0.5


def test_classify_scan_gives_probabilities_despite_blank_slabs(template):
    classification = classify_scan(template.crop((slice(0, None), slice(0, None), slice(70, 100))))
    assert sum(classification.contrasts.values()) + classification.other == pytest.approx(1)


def test_classify_scan_detects_wrong_axes_and_noise(template):
    assert classify_scan(template).correct_axes > 0.5
    assert classify_scan(template.with_data(template.data[:, :, ::-1])).correct_axes < 0.5
    noise = np.random.default_rng(0).uniform(1, 2, template.shape) * (template.data > 0)
    assert classify_scan(template.with_data(noise)).other > 0.5


@pytest.mark.parametrize("contrast", Contrast)
def test_classify_scan_recognises_held_out_patient(brats_paths, contrast):
    assert classify_scan(load(brats_paths[contrast])).contrasts[contrast] > 0.8
