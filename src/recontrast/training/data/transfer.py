"""Host-to-device copies that do not synchronise."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_tensor(values: ArrayLike, device: torch.device, dtype: type[np.generic] = np.float32) -> Tensor:
    """Copy a small array to `device` without waiting for the kernels that are queued there."""
    return torch.from_numpy(np.array(values, dtype)).to(device, non_blocking=True)
