"""Recovery of a known rotation from a brain's surface."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from recontrast.transforms import pose


@pytest.mark.parametrize("degrees", [(20, 0, 0), (-35, 0, 0), (0, -25, 20)])
def test_fit_pose_recovers_rotation(t1, degrees):
    expected = pose.estimate_pose(t1)
    rotation = Rotation.from_euler("xyz", degrees, degrees=True)
    actual = pose.fit_pose(rotation.apply(pose.sample_surface_points(t1)), pose._load_mean_shape())
    difference = Rotation.from_matrix(actual.rotation) * rotation * Rotation.from_matrix(expected.rotation).inv()
    assert np.degrees(difference.magnitude()) < 0.5
    assert actual.residual_mm == pytest.approx(expected.residual_mm, abs=0.05)
