"""Fit the mean brain shape and pose, the reference for pose correction.

python tools/fit_shape.py corpus/train > shape.json && mv shape.json src/recontrast/data
"""

import json
import sys
from pathlib import Path

import numpy as np

from recontrast import Contrast, load
from recontrast.datasets.discovery import discover_subjects
from recontrast.transforms.pose import Array, compute_shape_basis, fit_pose, sample_surface_points


def fit_mean_shape(surfaces: list[Array]) -> Array:
    points = np.concatenate(surfaces)
    return np.linalg.lstsq(compute_shape_basis(points), np.linalg.norm(points, axis=1))[0]


if __name__ == "__main__":
    surfaces = [
        sample_surface_points(load(subject.scans[Contrast.T1]).to_canonical())
        for subject in discover_subjects(Path(sys.argv[1]))
    ]
    initial_shape = fit_mean_shape(surfaces)
    typical_surfaces = [points for points in surfaces if fit_pose(points, initial_shape).degrees < 10]
    initial_shape = fit_mean_shape(typical_surfaces)
    print(
        json.dumps(
            fit_mean_shape([fit_pose(points, initial_shape).aligned_points for points in surfaces]).round(2).tolist()
        )
    )
