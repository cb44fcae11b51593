"""The CLI's allocator settings."""

import subprocess
import sys

import numpy as np

from recontrast import load, synthesize


def test_configure_process_does_not_change_voxels(model, t1_file, tmp_path):
    command = ["synth", "--t1", t1_file, "--to", "t2", "--model", model.path, "-o", tmp_path]
    path = subprocess.check_output([sys.executable, "-m", "recontrast", *command], text=True).strip()
    assert np.allclose(load(path).data, synthesize(t1=t1_file, to="t2", model=model)["t2"].data, atol=0.05)
