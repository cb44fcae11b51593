"""Train the skull stripper or the contrast classifier on the archives that are not held out.

python tools/scan_networks/train.py {stripper,classifier} ARCHIVE_DIRECTORY SECONDS BATCH_SIZE OUTPUT [INITIAL]

OUTPUT and INITIAL are safetensors files of weights.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from classifier_task import ClassifierTask
from dataset import ScanDataset
from safetensors.torch import load_file, save_file
from stripper_task import StripperTask

from recontrast.training.optimizers import Muon

TASKS = {"stripper": StripperTask, "classifier": ClassifierTask}
MUON_LEARNING_RATE = 0.03
ADAM_LEARNING_RATE = 3e-3
WARM_UP_STEPS = 30


def main(
    task_name: str,
    archive_directory: Path,
    seconds: float,
    batch_size: int,
    output_path: Path,
    initial_path: Path | None = None,
) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(bool(initial_path))
    torch.backends.cudnn.benchmark = True
    paths = [path for path in sorted(archive_directory.glob("*.npz")) if not np.load(path)["is_held_out"]]
    dataset = ScanDataset(paths, device)
    if device.type != "cpu":  # a default device slows every call
        torch.set_default_device(device)
    task = TASKS[task_name](dataset, batch_size)
    network = task.network
    if initial_path:
        network.load_state_dict(load_file(initial_path))
    kernels = {parameter for parameter in network.parameters() if parameter.ndim > 2 and min(parameter.shape[:2]) > 4}
    muon = Muon([parameter for parameter in network.parameters() if parameter in kernels], 0, 0.03)
    adam = torch.optim.Adam([p for p in network.parameters() if p not in kernels], betas=(0.9, 0.99), fused=True)
    mean_loss = torch.zeros(())
    start_time = time.monotonic()
    step = 0
    while (progress := (time.monotonic() - start_time) / seconds) < 1:
        step += 1
        learning_rate_factor = min(step / WARM_UP_STEPS, 1, (1 - progress) / 0.7)
        images, targets = task.draw_batch()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            outputs = network(images.nan_to_num(0, 0, 0))
        loss = task.compute_loss(outputs, targets)
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        for optimizer, learning_rate in ((muon, MUON_LEARNING_RATE), (adam, ADAM_LEARNING_RATE)):
            optimizer.param_groups[0]["lr"] = learning_rate * learning_rate_factor
            optimizer.step()
        mean_loss.lerp_(loss.detach(), max(0.01, 1 / step))
        if step in (1, 50) or step % 200 == 0:
            print(f"{task_name}: step {step}, {progress * seconds:.0f} s, loss {mean_loss.item():.4f}", flush=True)
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    save_file(weights, output_path, {"steps": str(step), "seconds": f"{seconds:g}", "scans": str(len(paths))})


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), *map(Path, sys.argv[5:]))
