"""Tests of the replay buffer."""

import numpy as np
import pytest
import torch

from recontrast.training.distributed import make_fabric
from recontrast.training.methods.adversarial import ReplayBuffer


def test_exchange_patches_replays_half_of_same_contrast_when_full():
    replay_buffer = ReplayBuffer(make_fabric("cpu"), 50)
    rng = np.random.default_rng(0)
    patch_ids = torch.arange(1000)
    output_ids = replay_buffer.exchange_patches(patch_ids[:, None].float(), patch_ids % 2, rng)[:, 0]
    assert torch.equal(output_ids[:100], patch_ids[:100])
    assert torch.equal(output_ids % 2, patch_ids % 2)
    assert (output_ids[100:] < patch_ids[100:]).float().mean() == pytest.approx(0.5, abs=0.05)
    assert list(map(len, replay_buffer.state_dict()["devices"][0])) == [50, 50, 0, 0]
