"""A trained generator in an ONNX file."""

import hashlib
import json
import threading
from importlib.resources import files
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from scipy import ndimage

from recontrast.contrast import Contrast
from recontrast.errors import OutOfMemoryError, RecontrastError, UsageError, summarize_error
from recontrast.models.card import FORMAT_VERSION, METADATA_KEY, ModelCard
from recontrast.models.container import CHECKSUM_BYTES, append_checksum
from recontrast.models.tiling import Tile, plan_tiles
from recontrast.preprocessing.network_input import NetworkInput
from recontrast.runtime import open_session, run_session
from recontrast.typing import PathLike
from recontrast.utils.resources import get_available_memory
from recontrast.utils.schema import format_validation_error
from recontrast.volume import FloatArray

INPUT_NAMES = ("images", "present", "profile", "origin")
OUTPUT_NAMES = ("synthetic", "log_error", "tumour")

_MAX_FILE_BYTES = 2**31  # protobuf's limit
_TILE_SHRINK_FACTOR = 0.8


class Model:
    """A model file, loaded once for any number of subjects. Loading it runs no code from the file.

    Args:
        path: A `model.onnx` written by `recontrast train` or `recontrast calibrate`. By default, the bundled model.

    Attributes:
        id: The first eight hex digits of the file's SHA-256.
        card: The training configuration, training data, licence terms and validation scores.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self.bundled = path is None
        self.path = Path(str(files("recontrast") / "data" / "model.onnx") if path is None else path).expanduser()
        try:
            if self.path.stat().st_size >= _MAX_FILE_BYTES:
                raise RecontrastError(f"{self.path}: too large for a model file; expected less than 2 GB")
            content = self.path.read_bytes()
        except OSError as error:
            raise RecontrastError(f"{self.path}: {summarize_error(error)}") from error
        self.id = hashlib.sha256(content).hexdigest()[:8]
        try:
            self._session = open_session(content)
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise RecontrastError(f"{self.path}: not an ONNX model, or damaged ({summarize_error(error)})") from error
        self.card = self._read_card()
        self._inference_lock = threading.Lock()
        if append_checksum(content[:-CHECKSUM_BYTES]) != content:
            raise RecontrastError(f"{self.path}: checksum mismatch; the file is damaged or was modified")

    @property
    def targets(self) -> list[Contrast]:
        """The contrasts that the model can synthesise."""
        return self.card.route.targets if self.card.route else self.card.contrasts

    def require_heads(self) -> None:
        """Raise `UsageError` if the model has no uncertainty head."""
        if not self.card.architecture.heads:
            raise UsageError(f"{self.path}: this model does not estimate its error; leave out --uncertainty")

    def predict(
        self, network_input: NetworkInput, memory_gb: float | None = None, *, uncertainty: bool = False
    ) -> FloatArray:
        """Predict all four contrasts on the grid of `network_input`, and apply the card's site calibration.

        Args:
            network_input: The preprocessed scans.
            memory_gb: The memory budget, above which the input is tiled. Defaults to half of the available memory.
                If an allocation fails, the tiles shrink.
            uncertainty: Append four channels with the expected absolute errors.
        """
        prediction = self.run_network(network_input, memory_gb, uncertainty=uncertainty)
        sources = [contrast for contrast in Contrast if network_input.intensity_statistics[contrast.channel].any()]
        for target in Contrast:
            if correction := self.card.get_correction(sources, target):
                correction.apply(network_input, *prediction[target.channel :: len(Contrast)])
        return prediction

    def run_network(
        self, network_input: NetworkInput, memory_gb: float | None = None, *, uncertainty: bool = False
    ) -> FloatArray:
        """Return the output of `predict` without the site calibration."""
        budget_bytes = get_available_memory() / 2 if memory_gb is None else memory_gb * 1e9
        max_voxels = int(budget_bytes / self.card.architecture.bytes_per_voxel)
        shape = network_input.images.shape[1:]
        while tiles := plan_tiles(shape, stride=self.card.stride, halo=self.card.halo, max_voxels=max_voxels):
            try:
                return self._predict_tiles(network_input, tiles, 1 + uncertainty)
            except MemoryError:
                max_voxels = int(_TILE_SHRINK_FACTOR * max(network_input.images[0][tile.source].size for tile in tiles))
        raise OutOfMemoryError(
            f"{network_input.reference.name}: too little memory for the smallest tile; "
            "free memory, or increase memory_gb (--memory)"
        )

    def _predict_tiles(self, network_input: NetworkInput, tiles: list[Tile], output_count: int) -> FloatArray:
        prediction = np.empty((output_count * len(Contrast), *network_input.images.shape[1:]), np.float32)
        presence_mask = (network_input.intensity_statistics.max(axis=1) > 0).astype(np.float32)
        for tile in tiles:
            origin = network_input.origin + np.array([axis_slice.start for axis_slice in tile.source], np.float32)
            inputs = (network_input.images[:, *tile.source], presence_mask, network_input.intensity_statistics, origin)
            feed = {name: np.ascontiguousarray(value[None]) for name, value in zip(INPUT_NAMES, inputs, strict=True)}
            try:
                with self._inference_lock:  # one pass uses every core, and a second would double the memory
                    images, *log_errors = run_session(self._session, OUTPUT_NAMES[:output_count], feed)
            except MemoryError:
                raise
            except Exception as error:
                raise RecontrastError(f"{self.path}: the model failed to run ({summarize_error(error)})") from error
            prediction[: len(Contrast), *tile.destination] = images[0][:, *tile.crop]
            if log_errors:
                prediction[len(Contrast) :, *tile.destination] = np.exp(_upsample_maps(log_errors[0][0])[:, *tile.crop])
        if not np.isfinite(prediction).all():
            raise RecontrastError(f"{self.path}: the output contains NaN or infinite values; the model is damaged")
        return prediction

    def _read_card(self) -> ModelCard:
        try:
            fields = json.loads(self._session.get_modelmeta().custom_metadata_map[METADATA_KEY])
            if fields["format_version"] > FORMAT_VERSION:
                raise RecontrastError(f"{self.path}: a newer recontrast wrote this model; upgrade to use it")
            return ModelCard.model_validate(fields)
        except ValidationError as error:
            raise RecontrastError(f"{self.path}: the card is damaged ({format_validation_error(error)})") from error
        except (KeyError, TypeError, ValueError) as error:
            raise RecontrastError(
                f"{self.path}: no readable model card; use a model.onnx from `recontrast train`"
            ) from error


def _upsample_maps(maps: FloatArray) -> FloatArray:
    """Upsample `maps`, of shape (4, X, Y, Z), by a factor of 2 with linear interpolation."""
    for axis in (3, 2, 1):
        maps = ndimage.correlate1d(maps.repeat(2, axis), [0.25, 0.5, 0.25], axis, mode="nearest")
    return maps
