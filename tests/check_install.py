"""Run a head with skull through an installed recontrast, without a network. `.ci/check-wheel` calls this script."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from phantoms import make_head_phantom

import recontrast
from recontrast.cli.main import app


def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        raise RuntimeError(f"unexpected network access: {event}")


sys.addaudithook(reject_network_access)
assert Path(recontrast.__file__).is_relative_to(sys.prefix)
assert find_spec("torch") is None

head, mask = make_head_phantom()
input_path = Path(sys.argv[1])  # its suffix selects the format
recontrast.save(head, input_path)
output_directory = Path(f"out-{input_path.name}")
assert not app(["synth", "--t1", str(input_path), "-o", str(output_directory)], standalone_mode=False)
output_paths = sorted(output_directory.glob("*.nii.gz"))
assert len(output_paths) == 3
for output_path in output_paths:
    brain = recontrast.load(output_path).data > 0
    assert 2 * np.sum(brain * mask.data) / (brain.sum() + mask.data.sum()) > 0.95
