"""Train the baseline: MONAI's U-Net from T1, with Adam in fp32, on the `supervised` recipe's patches.

    python benchmarks/monai_training.py CORPUS CACHE MINUTES

Prints its scores on `val` as JSON. It uses recontrast's patches, schedule and fast SSIM, so only the
network and optimiser differ. It is scored on whole volumes and in sliding windows, since instance
normalisation may favour either.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

from recontrast import Model, scan
from recontrast.preprocessing.network_input import NetworkInput
from recontrast.training import losses
from recontrast.training.card_builder import score_subject, summarize_scores
from recontrast.training.data.cache import build_cache
from recontrast.training.data.dataset import StepDataset
from recontrast.training.data.split import split_cohort
from recontrast.training.losses import prepare_loss_inputs
from recontrast.training.options import Options
from recontrast.training.trainer import compute_learning_rate_factor

corpus = Path(sys.argv[1])
cache = Path(sys.argv[2])
seconds = 60 * float(sys.argv[3])
training, validation = (build_cache(scan(corpus / split), cache, (), lambda: None) for split in ("train", "val"))
recipe = Options(recipe="supervised", sources="t1").resolve_recipe(None)
steps = StepDataset(recipe, split_cohort(training, validation, recipe), (0, 0), fine_tuning=False)
torch.manual_seed(0)
network = UNet(3, 1, 3, (32, 64, 128, 256), (2, 2, 2), num_res_units=2)
optimizer = torch.optim.Adam(network.parameters())


def predict_contrasts(t1: torch.Tensor) -> torch.Tensor:
    return torch.cat([t1, (1 + network(t1)) * (t1 > 0)], dim=1)


start = time.monotonic()
for step_index in itertools.count():
    if (progress := (time.monotonic() - start) / seconds) >= 1:
        break
    [batch] = steps[step_index, progress].paired
    loss_inputs = prepare_loss_inputs(predict_contrasts(batch.images[:, :1]), batch)
    optimizer.param_groups[0]["lr"] = 1e-3 * compute_learning_rate_factor(progress, recipe.optimiser)
    optimizer.zero_grad()
    (losses.l1_loss(*loss_inputs) + recipe.losses.structural * losses.ssim_loss(*loss_inputs)).backward()
    optimizer.step()


class MonaiModel(Model):
    """Adapts the MONAI network to the `Model` interface, so that the same code scores it."""

    use_sliding_window = False

    @torch.inference_mode()
    def predict(self, network_input: NetworkInput, *_: object, **__: object) -> np.ndarray:
        t1 = torch.from_numpy(network_input.images[None, :1])
        if not self.use_sliding_window:
            return predict_contrasts(t1)[0].numpy()
        output = sliding_window_inference(t1, recipe.sampling.final_patch, 8, predict_contrasts, mode="gaussian")
        return output[0].numpy()


baseline = MonaiModel()
scores = {}
for name, baseline.use_sliding_window in (("whole", False), ("in windows", True)):
    direction_scores = summarize_scores(
        result for entry in validation for result in score_subject(baseline, entry, "t1")
    )
    scores[name] = [direction.model_dump(mode="json") for direction in direction_scores]
print(json.dumps({"steps": step_index, "scores": scores}))
