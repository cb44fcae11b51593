"""The header label that identifies a scan as synthetic."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from recontrast.contrast import Contrast, join_labels

_PREFIX = "SYNTHETIC "
UNKNOWN_LABEL = f"{_PREFIX}scan"
"""The label of a synthetic scan whose target, sources and model are unknown."""

_CONTRAST_PATTERN = "|".join(contrast.label for contrast in Contrast)
_LABEL_PATTERN = re.compile(
    rf"{_PREFIX}({_CONTRAST_PATTERN}) from ((?:(?:{_CONTRAST_PATTERN})\+?)+); recontrast model (\w+)"
)


class ParsedLabel(NamedTuple):
    """The fields of a label from `make_label`."""

    target: Contrast
    sources: tuple[Contrast, ...]
    model: str


def make_label(target: Contrast, sources: Iterable[Contrast], model_id: str) -> str:
    """Return the label for `target` synthesised from `sources`. It fits NIfTI's 80-byte `descrip` field."""
    return f"{_PREFIX}{target.label} from {join_labels(sources)}; recontrast model {model_id}; not diagnostic"


def make_uncertainty_label(target: Contrast) -> str:
    """Return the label for the uncertainty map of `target`."""
    return f"{_PREFIX}map of a synthetic {target.label}'s expected error; not a scan"


def find_label(description: str) -> str:
    """Return `description` if it is a synthetic label, otherwise an empty string."""
    return description if description.startswith(_PREFIX) else ""


def parse_label(label: str) -> ParsedLabel | None:
    """Parse `label`, or return None if it is not in the format of `make_label`."""
    if not (match := _LABEL_PATTERN.match(label)):
        return None
    return ParsedLabel(Contrast.parse(match[1]), tuple(map(Contrast.parse, match[2].strip("+").split("+"))), match[3])
