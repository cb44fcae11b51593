"""Parsing of subject IDs and image kinds from file names."""

import re
from typing import Literal, NamedTuple

from recontrast.contrast import CONTRAST_ALIASES, Contrast
from recontrast.datasets.sequences import (
    AGENT_WORDS,
    NO_AGENT_WORDS,
    PROCESSING_WORDS,
    TECHNIQUE_PATTERN,
    classify_sequence,
    names_contrast,
)
from recontrast.io.bids import LABEL_PATTERN
from recontrast.io.dicom.parameters import SequenceParameters
from recontrast.io.location import IMAGE_EXTENSION_PATTERN

ImageKind = Contrast | Literal["seg", "mask"]

IMAGE_KINDS: tuple[ImageKind, ...] = (*Contrast, "seg", "mask")
LEGACY_BRATS_PATTERN = re.compile(r"VSD\.Brain.*?\.(?:MR_(\w+)|OT)\b")
"""Matches BraTS names up to 2016, where each scan has a directory of the same name in the subject directory."""

SESSION_PATTERN = re.compile(
    r"(?i)base[-_ ]?line|(?:follow[-_ ]?up|fu|(?:pre|post)[-_ ]?(?:op|rt|tx|treatment))[-_ ]?\d*d?"
    r"|(?:session|visit|timepoint|tp|day|week|month|year)[-_ ]?\d+(?:-\d)?|(?:19|20)\d\d-?[01]\d-?[0-3]\d"
)
"""Matches the usual names of a session."""

_SEG_WORDS = ("seg", "segm", "segmentation")
_KIND_ALIASES: dict[str, ImageKind] = {
    **CONTRAST_ALIASES,
    **{
        spelling: Contrast.T1C
        for t1 in ("t1", "t1w", "mprage")
        for agent in AGENT_WORDS
        for spelling in (t1 + agent, agent + t1)
    },
    **dict.fromkeys([*_SEG_WORDS, "dseg", "truth"], "seg"),
    **dict.fromkeys([prefix + word for prefix in ("tumor", "tumour") for word in _SEG_WORDS], "seg"),
    **dict.fromkeys(["mask", "brainmask"], "mask"),
}
_SESSION_ID_PATTERNS = (
    re.compile(r"(.+)_ses-([^/]+)"),
    re.compile(r"(BraTS-[A-Z]+-\d+)-(\d+)"),
    re.compile(r"(UPENN-GBM-\d+)_(\d+)"),
    re.compile(rf"(?i)(.*\d)[-_ ]({SESSION_PATTERN.pattern.removeprefix('(?i)')}|[sv]\d)"),
)
_DESCRIPTION_WORD_PATTERN = re.compile(r"(?i)[^\W_]+?(?:(?<=\d)(?=t[12]|flair)|(?![^\W_]))")  # splits P01T1
_BIDS_ENTITIES_PATTERN = re.compile(rf"sub-{LABEL_PATTERN}_(?:[a-z]+-{LABEL_PATTERN}_)*")
_BIDS_SUBJECT_PATTERN = re.compile(rf"sub-{LABEL_PATTERN}(_ses-{LABEL_PATTERN})?(?=_)")


class ParsedFilename(NamedTuple):
    """A parsed file name. The subject is empty if the name is only a contrast."""

    subject: str
    kind: ImageKind | None


def strip_extension(file_name: str) -> str:
    """Remove the image extension from `file_name`."""
    return IMAGE_EXTENSION_PATTERN.sub("", re.sub(r"(?i)\.img$", "", file_name))


def parse_image_kind(word: str) -> ImageKind | None:
    """Return the image kind for `word` (lower case, without punctuation), or None."""
    return _KIND_ALIASES.get(word)


def format_image_kind(kind: ImageKind) -> str:
    """Return the display name of `kind`."""
    return kind.label if isinstance(kind, Contrast) else kind


def parse_filename(file_name: str) -> ParsedFilename:
    """Split `file_name`, such as `BraTS2021_00002_t1ce.nii.gz`, into its verbatim subject ID and image kind."""
    if legacy_match := LEGACY_BRATS_PATTERN.match(file_name):
        return ParsedFilename("", parse_image_kind(legacy_match[1].lower()) if legacy_match[1] else "seg")
    stem = strip_extension(file_name)
    entities_match = _BIDS_ENTITIES_PATTERN.match(stem)
    words = [word for word in _split_words(stem) if not entities_match or word.start() >= entities_match.end()]
    bids_match = _BIDS_SUBJECT_PATTERN.match(stem)
    for word_count in (3, 2, 1):
        if len(words) >= word_count and (
            kind := parse_image_kind("".join(word[0] for word in words[-word_count:]).lower())
        ):
            subject = stem[: words[-word_count].start()].rstrip("_-. ")
            if isinstance(kind, Contrast) and bids_match:
                kind = Contrast.T1C if kind is Contrast.T1 and "_ce-" in stem else kind
            elif isinstance(kind, Contrast) and (parsed := split_description(file_name)).description:
                subject = parsed.subject
                kind = classify_sequence(SequenceParameters(parsed.description)).contrast
            if kind in ("seg", "mask") and (parsed_scan := parse_filename(subject)).kind:  # as in 007_t1_mask
                subject = parsed_scan.subject
            return ParsedFilename(bids_match[0] if bids_match else subject, kind)
    return ParsedFilename(bids_match[0] if bids_match else stem, None)


class ParsedDescription(NamedTuple):
    subject: str
    description: str


def split_description(file_name: str) -> ParsedDescription:
    """Split `file_name`, such as `007_t2_space_dark-fluid.nii`, into subject ID and sequence description."""
    stem = strip_extension(file_name)
    bids_match = _BIDS_SUBJECT_PATTERN.match(stem)
    matches = list(_DESCRIPTION_WORD_PATTERN.finditer(stem, bids_match.end() if bids_match else 0))
    words = [match[0].lower() for match in matches]
    if not (indices := [index for index, word in enumerate(words) if _is_contrast_word(word)]):
        return ParsedDescription(stem, "")
    start = matches[0 if bids_match else _find_description_start(words, indices)].start()
    return ParsedDescription(stem[:start].rstrip("_-. "), stem[start:])


def _is_contrast_word(word: str) -> bool:
    return names_contrast(word) or isinstance(parse_image_kind(word), Contrast)


def _find_description_start(words: list[str], contrast_indices: list[int]) -> int:
    """Return the index of the first of `words` that describes the sequence and is not part of the subject ID."""
    start = contrast_indices[-1]
    for index in reversed(contrast_indices[:-1]):
        gap = words[index + 1 : start]
        is_time_point = not gap and all(re.match(r"t[12]", word) for word in (words[index], words[start]))
        if is_time_point or any(re.search(r"\d", word) and not TECHNIQUE_PATTERN.fullmatch(word) for word in gap):
            break
        start = index
    while start and not re.fullmatch(r"p\d", word := words[start - 1]):  # an ID, not an acceleration factor
        if words[: start - 1][-1:] == ["ses"] or not (
            word in (*AGENT_WORDS, *NO_AGENT_WORDS) or TECHNIQUE_PATTERN.fullmatch(word)
        ):
            break
        start -= 1
    return start


def split_session(subject: str) -> tuple[str, str | None]:
    """Split the ID `subject`, such as `sub-04_ses-1` or `P04_baseline`, into patient and session, if it has one."""
    session_match = next(filter(None, (pattern.fullmatch(subject) for pattern in _SESSION_ID_PATTERNS)), None)
    return (session_match[1], session_match[2]) if session_match else (subject, None)


def get_patient_id(subject: str) -> str:
    """Strip the session from `subject`: `_ses-2`, the last number of `BraTS-GLI-00005-001`, or a directory."""
    return split_session(subject.rpartition("/")[2])[0]


def _split_words(stem: str) -> list[re.Match[str]]:
    """Split `stem` into alphanumeric words, without trailing processing suffixes."""
    words = list(re.finditer(r"[^\W_]+", stem))
    while words and words[-1][0].lower() in PROCESSING_WORDS:
        words.pop()
    return words
