"""The acquisition parameters of an MR sequence, from DICOM attributes or a JSON sidecar."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

NON_MAGNITUDE_TYPES = {"P", "PHASE", "R", "REAL", "I", "IMAGINARY"}

_AGENT_PATTERN = re.compile(r"(?i)[\d., ]*(ml|cc)? *(gado\w+|gadavist|gad|gd|dotarem|magnevist|omniscan|\w+hance|yes)")
_NO_AGENT_PATTERN = re.compile(r"(?i)[\W0]*(no?|none|n\W?a)?\W*")


@dataclass(frozen=True)
class SequenceParameters:
    """The acquisition parameters that determine a contrast. Times are in ms, and 0 if absent.

    Attributes:
        description: The series description. It can contain the patient's name, and must not be displayed.
        keywords: The upper-case values of the image type, scanning sequence and body part.
        has_contrast_agent: Whether an agent was administered, or None if the attribute has unrecognised text.
        modality: The DICOM modality code, or an empty string.
    """

    description: str = field(default="", repr=False)
    repetition_time: float = 0
    echo_time: float = 0
    inversion_time: float = 0
    keywords: frozenset[str] = frozenset()
    has_contrast_agent: bool | None = False
    modality: str = ""


def parse_contrast_agent(attributes: Any) -> bool | None:
    """Return whether the Contrast/Bolus module in `attributes`, a dataset or a dictionary, records an agent.

    ContrastBolusAgent is free text, which sites also use to state that there was none. Unrecognised text gives None.
    """
    if attributes.get("ContrastBolusAgentSequence") or any(
        parse_number(attributes.get(name)) > 0 for name in ("ContrastBolusVolume", "ContrastBolusTotalDose")
    ):
        return True
    texts = [str(attributes.get(name) or "") for name in ("ContrastBolusAgent", "ContrastBolusIngredient")]
    if any(_AGENT_PATTERN.fullmatch(text.strip()) for text in texts):
        return True
    return False if all(map(_NO_AGENT_PATTERN.fullmatch, texts)) else None


def parse_number(value: Any) -> float:
    """Return the first number in `value`, or 0 if it has none."""
    try:
        return float(np.ravel(value)[0] or 0)
    except (TypeError, ValueError, IndexError):
        return 0


def parse_keywords(value: Any) -> set[str]:
    """Return the upper-case items of `value`, a string or a sequence of strings."""
    return {str(word).upper() for word in ([value] if isinstance(value, str) else value or ()) if word}
