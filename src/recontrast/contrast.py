"""The four MRI contrasts and their aliases."""

import re
from collections.abc import Iterable
from enum import StrEnum

from recontrast.errors import UsageError


class Contrast(StrEnum):
    """An MRI contrast. The member order is the channel order of every network."""

    T1 = "t1"
    T1C = "t1c"
    T2 = "t2"
    FLAIR = "flair"

    @property
    def label(self) -> str:
        """The display name: T1, T1c, T2 or FLAIR."""
        return "T1c" if self is Contrast.T1C else self.name

    @property
    def channel(self) -> int:
        """The channel index in network inputs and outputs."""
        return list(Contrast).index(self)

    @classmethod
    def parse(cls, text: str) -> "Contrast":
        """Parse the name or alias in `text`, ignoring case and punctuation. Raise `UsageError` if it is unknown."""
        try:
            return CONTRAST_ALIASES[re.sub(r"[\W_]", "", text).lower()]
        except KeyError:
            raise UsageError(f"{text!r} is not a contrast: choose from {', '.join(cls)}") from None


CONTRAST_ALIASES = {
    **dict.fromkeys(["t1", "t1w", "t1n", "t1pre", "t1wpre", "mprage"], Contrast.T1),
    **dict.fromkeys(["t1c", "t1ce", "t1wce", "cet1", "t1gd", "t1gad", "t1post", "t1wpost"], Contrast.T1C),
    **dict.fromkeys(["t2", "t2w"], Contrast.T2),
    **dict.fromkeys(["flair", "t2f", "t2flair", "t2wflair"], Contrast.FLAIR),
}


def join_labels(contrasts: Iterable[Contrast]) -> str:
    """Join the labels of `contrasts` with plus signs, as in `T1+FLAIR`."""
    return "+".join(contrast.label for contrast in contrasts)


def parse_contrasts(names: str | Iterable[Contrast | str] | None) -> list[Contrast]:
    """Parse `names`, a list or a string such as `t2,flair`, into unique contrasts in channel order."""
    tokens = re.split(r"[\s,]+", names) if isinstance(names, str) else names or ()
    return sorted({Contrast.parse(token) for token in tokens if token}, key=lambda contrast: contrast.channel)
