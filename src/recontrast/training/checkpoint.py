"""Saving and restoring the state of a run. Loading a checkpoint executes no code from the file."""

import io
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from torch import Tensor

from recontrast.errors import RecontrastError, summarize_error
from recontrast.io.atomic import remove_temporary_files, write_atomically
from recontrast.training.recipe import Recipe

FORMAT_VERSION = 2


@dataclass
class History:
    """The progress of a run. The field names are checkpoint keys.

    Attributes:
        step: The number of completed steps.
        seconds: The elapsed training time.
        rows: The rows of the log.
        recent: The losses of each step since the last row; None for a step with a non-finite gradient.
        best_step: The step with the highest validation score.
        best_score: The validation score at `best_step`.
        best_weights: The generator's state dict at `best_step`.
    """

    step: int = 0
    seconds: float = 0.0
    rows: list[dict[str, float]] = field(default_factory=list)
    recent: list[dict[str, float] | None] = field(default_factory=list)
    best_step: int | None = None
    best_score: float = float("-inf")
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def get_checkpoint_paths(output_directory: Path) -> tuple[Path, Path]:
    """Return the paths of the latest and the previous checkpoint in `output_directory`."""
    return output_directory / "checkpoint.pt", output_directory / "checkpoint-previous.pt"


class CheckpointManager:
    """Maintains a run's latest and previous checkpoints.

    Args:
        output_directory: The run's directory.
        recipe: The run's recipe. Except for its duration, it must match the checkpoint's on resuming.
        settings: Further values that must match. Their keys appear in the error message.
    """

    def __init__(self, output_directory: Path, recipe: Recipe, settings: Mapping[str, Any]) -> None:
        self._latest_path, self._previous_path = get_checkpoint_paths(output_directory)
        self._settings = {"recipe": _normalize_recipe(recipe.to_dict()), **settings}
        self._is_latest_valid = True

    def save(self, fabric: Fabric, parts: Mapping[str, Any], history: History) -> None:
        """Save `history` and the state dicts of `parts`. Every rank must call this; only rank 0 writes."""
        states = {name: part.state_dict() for name, part in parts.items()}
        if fabric.is_global_zero:
            buffer = (
                io.BytesIO()
            )  # when writing to a file, torch.save replaces a full disk's OSError with its own error
            checkpoint = {"settings": self._settings, "history": vars(history), "parts": states}
            torch.save({"format_version": FORMAT_VERSION, **checkpoint}, buffer)

            def write_and_rotate(temporary_path: Path) -> None:
                temporary_path.write_bytes(buffer.getbuffer())
                if self._is_latest_valid and self._latest_path.exists():
                    self._latest_path.replace(self._previous_path)

            remove_temporary_files(self._latest_path)
            write_atomically({self._latest_path: write_and_rotate}, overwrite=True)
            self._is_latest_valid = True
        fabric.barrier()

    def restore(self, parts: Mapping[str, Any], log_message: Callable[[str], None]) -> History:
        """Load the latest readable checkpoint into `parts` and return its history. `log_message` reports a fallback."""
        checkpoint = self._read_latest_valid(log_message)
        if checkpoint["format_version"] > FORMAT_VERSION:
            raise RecontrastError(
                f"{self._latest_path}: expected format_version {FORMAT_VERSION} or lower, got "
                f"{checkpoint['format_version']}; upgrade recontrast to resume this run"
            )
        stored_settings = checkpoint["settings"] | {"recipe": _normalize_recipe(checkpoint["settings"]["recipe"])}
        for name, value in self._settings.items():
            if stored_settings.get(name, value) != value:
                detail = f" (method {stored_settings[name]['method']})" if name == "recipe" else ""
                raise RecontrastError(
                    f"{self._latest_path}: the checkpoint has a different {name}{detail}; "
                    f"resume with the original {name}, or restart with --overwrite and without --resume"
                )
        for name, part in parts.items():
            part.load_state_dict(checkpoint["parts"][name])
        return History(**checkpoint["history"])

    def _read_latest_valid(self, log_message: Callable[[str], None]) -> dict[str, Any]:
        try:
            return _read_checkpoint(self._latest_path)
        except RecontrastError as error:
            try:
                checkpoint = _read_checkpoint(self._previous_path)
            except RecontrastError:
                raise RecontrastError(f"{error}, and no previous one is readable; restart with --overwrite") from error
            self._is_latest_valid = False
            log_message(f"{error}; resuming from the previous checkpoint, at step {checkpoint['history']['step']}")
            return checkpoint


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify the CRCs
                raise ValueError("checksum mismatch")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if "format_version" not in checkpoint:
            raise ValueError("format_version is missing")
    except Exception as error:  # any error of the zip reader or of the restricted unpickler
        raise RecontrastError(f"{path}: not a readable checkpoint ({summarize_error(error)})") from error
    return checkpoint


def _normalize_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return `recipe` with defaults filled in, and without `steps` and `epochs`, which may change on resuming."""
    settings = Recipe.model_validate(recipe | {"steps": 1, "epochs": None}).to_dict()
    return {name: value for name, value in settings.items() if name != "steps"}
