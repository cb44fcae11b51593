"""Geometric accuracy of the resampler."""

import numpy as np
from helpers import apply_rigid_transform
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec

from recontrast import Volume
from recontrast.transforms.resample import resample_volume


def make_ramp(shape, affine):
    return 200 + apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ np.array([0.5, -1, 2])


@given(
    spacing=st.tuples(*[st.floats(0.6, 4)] * 3),
    degrees=st.just((0, 0, 0)) | st.tuples(*[st.floats(-30, 30)] * 3),
    shift=st.tuples(*[st.floats(-3, 3)] * 3),
)
def test_resample_volume_preserves_linear_ramp(spacing, degrees, shift):
    source_affine = from_matvec(1.5 * np.eye(3), [-30, -30, -30])
    source = Volume(make_ramp((41, 41, 41), source_affine), source_affine)
    target = Volume(np.zeros((5, 5, 5)), from_matvec(np.diag(spacing), -2 * np.array(spacing)))
    target = apply_rigid_transform(target, degrees, shift)
    resampled = resample_volume(source, target.shape, target.affine)
    assert np.abs(resampled - make_ramp(target.shape, target.affine)).max() < 0.3
