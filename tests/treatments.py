"""Perturbations that image processing pipelines apply to voxel arrays."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation


def normalize_z_score(data):
    brain = data[data > 0]
    return np.where(data > 0, (data - brain.mean()) / brain.std(), 0)


def apply_bias_field_and_gamma(data):
    x, y, z = (
        np.linspace(-1, 1, size).reshape(shape)
        for size, shape in zip(data.shape, 1 - 2 * np.eye(3, dtype=int), strict=True)
    )
    return (data * np.exp(0.3 * x - 0.2 * y * y + 0.2 * x * z)) ** 0.7


def add_noise(data):
    return data + np.random.default_rng(0).normal(0, 0.2 * data[data > 0].std(), data.shape)


def downsample_and_upsample(data):
    coarse = ndimage.zoom(data, 0.5, order=1, grid_mode=True, mode="nearest")
    return ndimage.zoom(coarse, np.divide(data.shape, coarse.shape), order=1, grid_mode=True, mode="nearest")


def make_rigid_resampler(degrees, axis=(1, 2, -2)):
    matrix = Rotation.from_rotvec(degrees * np.divide(axis, np.linalg.norm(axis)), degrees=True).as_matrix()

    def resample(data):
        centre = np.divide(data.shape, 2)
        return ndimage.affine_transform(data, matrix, centre - matrix @ centre + [2.3, -4.1, 1.6], order=1)

    return resample


WATERMARK_PERTURBATIONS = {
    "int16": lambda data: np.rint(data),
    "uint8": lambda data: np.rint(data * (255 / data.max())),
    "z-scores": normalize_z_score,
    "z-scores with the background": lambda data: (data - data.mean()) / data.std(),
    "a bias field and gamma": apply_bias_field_and_gamma,
    "flips and a permutation": lambda data: data[::-1, :, ::-1].transpose(2, 0, 1),
    "cropping": lambda data: data[37:-30, 41:-35, 13:-20],
    "padding": lambda data: np.pad(data, [(7, 3), (0, 11), (20, 5)]),
    "half the brain": lambda data: data[: len(data) // 2],
    "noise of 20%": add_noise,
    "blur of 1 voxel": lambda data: ndimage.gaussian_filter(data, 1),
    "a half-voxel shift": lambda data: ndimage.shift(data, 0.5, order=1),
    "2 mm and back": downsample_and_upsample,
    "a rotation of 3°": make_rigid_resampler(3, (0, 0, 1)),
    "a rotation of 10°": make_rigid_resampler(10),
}
