"""The VGG16 feature extractor of the perceptual loss."""

import os
import re
import zipfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from recontrast.errors import RecontrastError, summarize_error
from recontrast.typing import PathLike

DEFAULT_WEIGHTS = "timm/vgg16.tv_in1k"

_STAGE_WIDTHS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_HUB_FILE_NAME = "model.safetensors"
_REMEDY = (
    f"download {_HUB_FILE_NAME} from huggingface.co/{DEFAULT_WEIGHTS} and pass it as --vgg, or add --without perceptual"
)


class Vgg16(nn.Module):
    """The convolutional layers of VGG16, with the weight names of timm and torchvision. `load_vgg` initialises it."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        in_channels = 3
        for widths in _STAGE_WIDTHS:
            for out_channels in widths:
                self.features.append(nn.Conv2d(in_channels, out_channels, 3, padding=1, device="meta"))
                self.features.append(nn.ReLU(inplace=True))
                in_channels = out_channels
            self.features.append(nn.MaxPool2d(2))

    def forward(self, slices: Tensor) -> list[Tensor]:
        """Return relu1_2, 2_2, 3_3, 4_3 and 5_3 for greyscale `slices` (N, H, W) in [0, 1], with H, W ≥ 16."""
        mean = torch.tensor(_IMAGENET_MEAN).to(slices, non_blocking=True)[:, None, None]
        std = torch.tensor(_IMAGENET_STD).to(slices, non_blocking=True)[:, None, None]
        features = (slices[:, None] - mean) / std
        activations = []
        for layer in list(self.features)[:-1]:
            if isinstance(layer, nn.MaxPool2d):
                activations.append(features)
            features = layer(features)
        return [*activations, features]


def load_vgg(source: PathLike = DEFAULT_WEIGHTS) -> Vgg16:
    """Load a frozen `Vgg16` from `source`: a `.safetensors` file, a `.pth` file or a Hugging Face repository id."""
    path = Path(source).expanduser()
    if not path.exists():
        repository_id = path.as_posix()
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository_id) or path.suffix in (".safetensors", ".pth"):
            raise RecontrastError(f"{source}: no such file of VGG16 weights; {_REMEDY}")
        path = _download_weights(repository_id)
    network = Vgg16()
    try:
        weights = _read_weights(path)
        network.load_state_dict({name: weights[name].float().clone() for name in network.state_dict()}, assign=True)
    except Exception as error:  # any reader error, a missing layer or a shape mismatch
        raise RecontrastError(
            f"{source}: not loadable as VGG16 weights ({summarize_error(error)}); {_REMEDY}"
        ) from error
    return network.requires_grad_(False).to(memory_format=torch.channels_last)


def _read_weights(path: Path) -> dict[str, Tensor]:
    """Read the tensors in `path` without executing code from the file."""
    if path.suffix != ".pth":
        return load_file(path)
    if not zipfile.is_zipfile(path):  # torch's own error recommends weights_only=False, which executes pickled code
        raise ValueError("expected the zip format of PyTorch 1.6 or later; the legacy format cannot be loaded safely")
    return torch.load(path, "cpu", weights_only=True)


def _download_weights(repository_id: str) -> Path:
    """Return the weights file of `repository_id` in the Hugging Face cache. Only a cache miss sends a request."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read by the downloader's native extension
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_DISABLE_TELEMETRY = True  # the module may have been imported before the variable was set
    try:
        cached_path = try_to_load_from_cache(repository_id, _HUB_FILE_NAME)
        return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(repository_id, _HUB_FILE_NAME))
    except Exception as error:  # the errors of the hub and of its HTTP client have no common base class
        raise RecontrastError(
            f"the perceptual loss requires VGG16 weights, but {repository_id} could not be downloaded "
            f"({type(error).__name__}); {_REMEDY}"
        ) from error
