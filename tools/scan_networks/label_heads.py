"""Label T1 heads with deepbet, on a 1 mm grid. It runs in an environment of its own: deepbet and torch 2.13.

python tools/scan_networks/label_heads.py MASK_DIRECTORY T1...
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from deepbet import BrainExtraction
from torch.nn import functional

mask_directory, *paths = map(Path, sys.argv[1:])
mask_directory.mkdir(parents=True, exist_ok=True)
extractor = BrainExtraction(no_gpu=True)
for path in paths:
    image = nib.as_closest_canonical(nib.squeeze_image(nib.load(path)))
    shape = np.rint(image.shape * nib.affines.voxel_sizes(image.affine)).astype(int)
    steps = image.shape / shape
    voxels = torch.from_numpy(np.ascontiguousarray(image.get_fdata(dtype=np.float32)))
    voxels = functional.interpolate(voxels[None, None], tuple(shape), mode="trilinear")[0, 0].numpy()
    mask = extractor.postprocess(extractor.run_model(voxels) > 0.5)
    affine = image.affine @ nib.affines.from_matvec(np.diag(steps), steps / 2 - 0.5)
    nib.save(nib.Nifti1Image(mask.astype(np.uint8), affine), mask_directory / f"{path.name.split('.')[0]}.nii.gz")
