"""Redaction of a patient's name and birth date from descriptions and paths."""

import re
import unicodedata
from pathlib import Path

from recontrast.utils.hashing import compute_digest

# Allowlist for displayed directory names. Any other word could be a variant of the patient's name.
_SAFE_WORD_PATTERN = re.compile(
    r"[a-z]|dicom|dicomdir|dcm|mri?|st|se|sr|im|pa|pat|pt|sub|ses|patient|subject|case|exam|study|series|scans?|images?"
    r"|files|resources|data|raw|anat|flair|ce|post|pre"
)


class PatientRedactor:
    """Removes one patient's identifiers from text and paths."""

    def __init__(self, identifier: str, name: str, birth_date: str) -> None:
        self._identity = identifier, name.strip("^ ").upper(), birth_date
        self._name_words = {word for word in _split_words(name) if len(word) > 1}
        year = birth_date[:4]
        month = birth_date[4:6]
        day = birth_date[6:8]
        date_formats = ((y + month + day, day + month + y, month + day + y) for y in (year, year[2:]))
        self._dates = {date for dates in date_formats for date in dates} if day else set()

    def make_pseudonym(self, study: str) -> str:
        """Return a BIDS ID for this patient and the UID `study`, independent of file paths."""
        return f"sub-{compute_digest(self._identity)}_ses-{compute_digest([study])[:8]}"

    def _contains_identifier(self, text: str) -> bool:
        words = _split_words(text)
        digits = re.sub(r"\D", "", text)
        contains_name = any(
            name_word in words or (len(name_word) > 3 and name_word in "".join(words)) for name_word in self._name_words
        )
        return contains_name or any(date in digits for date in self._dates)

    def redact_text(self, text: str) -> str:
        """Remove the words that identify the patient from `text`."""
        redacted = "".join(part for part in re.split(r"([\s_^,]+)", text) if not self._contains_identifier(part))
        return "" if self._contains_identifier(redacted) else " ".join(redacted.split())

    def redact_path(self, directory: Path, root: Path, description: str) -> Path:
        """Return `directory`, or its nearest ancestor that is safe to display.

        Components below the user-supplied `root` may contain only allowlisted words and words of `description`.
        """
        description_words = set(_split_words(self.redact_text(description)))
        parts = directory.parts
        for depth, part in enumerate(parts):
            unknown_words = (
                word
                for word in _split_words(part)
                if word not in description_words and not _SAFE_WORD_PATTERN.fullmatch(word)
            )
            if self._contains_identifier(part) or (depth >= len(root.parts) and any(unknown_words)):
                return Path(*parts[:depth])
        return directory


def redact_unknown_path(directory: Path, root: Path) -> Path:
    """Return the nearest ancestor of `directory` that is safe to display for any patient's name and birth date."""
    safe_path = PatientRedactor("", "", "").redact_path(directory, root, "")
    while len(safe_path.parts) > len(root.parts) and re.search(r"(\d\W?){6}", str(safe_path.relative_to(root))):
        safe_path = safe_path.parent  # six digits can be a birth date
    return safe_path


def _split_words(text: str) -> list[str]:
    """Split `text` into case-folded runs of letters without diacritics."""
    unaccented = "".join(
        character for character in unicodedata.normalize("NFKD", text) if not unicodedata.combining(character)
    )
    return re.findall(r"[^\W\d_]+", unaccented.casefold())
