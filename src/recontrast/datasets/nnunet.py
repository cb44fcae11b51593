"""Channel order in the `dataset.json` of nnU-Net and the Medical Segmentation Decathlon."""

from pathlib import Path
from typing import NamedTuple

from recontrast.contrast import Contrast
from recontrast.errors import RecontrastError, UsageError
from recontrast.io.bids import read_json

DATASET_FILE_NAME = "dataset.json"


class NnunetDataset(NamedTuple):
    """The channel names by index, the file extension, and whether the labels are defined."""

    names: dict[int, str]
    extension: str
    has_labels: bool = False

    def contrast(self, channel: int) -> Contrast | None:
        """Return the contrast at index `channel`, or None if its name is not a supported contrast."""
        try:
            return Contrast.parse(self.names.get(channel, ""))
        except UsageError:
            return None


def read_nnunet_dataset(path: Path) -> NnunetDataset | None:
    """Read the `dataset.json` at `path`, or return None if it has no channel mapping."""
    fields = read_json(path)
    names = fields.get("channel_names") or fields.get("modality")
    if not isinstance(names, dict):
        return None
    if not all(index.strip().isdecimal() for index in names):
        raise RecontrastError(f'{path}: channels must be numbered, as in "0": "T1", got {list(names)}')
    return NnunetDataset(
        {int(index): str(name) for index, name in names.items()},
        str(fields.get("file_ending", ".nii.gz")),
        "labels" in fields,
    )
