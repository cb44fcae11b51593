"""Run the inference baseline: apply MONAI's U-Net to a whole T1 and save three volumes with nibabel.

    python benchmarks/monai_unet.py T1 OUTPUT_DIRECTORY

The weights are random, which does not affect the run time.
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.networks.nets import UNet

image = nib.load(sys.argv[1])
t1 = image.get_fdata(dtype=np.float32)
brain = t1 > 0
padded = np.pad(t1 / t1[brain].mean(), [(0, -size % 8) for size in t1.shape])
network = UNet(3, 1, 3, (32, 64, 128, 256), (2, 2, 2), num_res_units=2).eval()
with torch.inference_mode():
    predictions = network(torch.from_numpy(padded)[None, None])[0].numpy()
for name, volume in zip(("t1c", "t2", "flair"), predictions, strict=True):
    data = volume[*map(slice, t1.shape)] * brain
    nib.save(nib.Nifti1Image(data, image.affine), Path(sys.argv[2], f"{name}.nii.gz"))
