"""The evidence for a scan's contrast in its description, timing parameters and contrast agent attributes.

The word lists do not have to be complete: a word that they lack leaves the contrast open, and the voxels decide.
"""

import re
from typing import NamedTuple

from recontrast.contrast import CONTRAST_ALIASES, Contrast
from recontrast.io.dicom.parameters import NON_MAGNITUDE_TYPES, SequenceParameters

T1_WEIGHTED = frozenset({Contrast.T1, Contrast.T1C})
TECHNIQUE_PATTERN = re.compile(
    r"ax|axial|tra|sag|sagittal|cor|coronal|[23]d|iso|fs|t?se|fse|frfse|ffe|tfe|gre|ir|tirm|space|spc|cube|vista|blade"
    r"|propeller|dark|fluid|darkfluid|p\d|\d+mm|fl[23]d|mpr"
)
"""Matches the lower-case words that identify neither the agent nor the subject."""
AGENT_WORDS = ("ce", "gd", "gad", "gado", "post", "postcontrast", "postgd", "postgad", "contrast")
NO_AGENT_WORDS = ("pre", "precontrast", "native", "non", "no")
PROCESSING_WORDS = ("brain", "bet", "stripped", "ss", "reg", "n4", "preproc")

_EXCLUDED_KEYWORDS = {
    "a localiser": {"LOCALIZER"},
    "not a magnitude image": NON_MAGNITUDE_TYPES,
    "echo-planar, or a map": {"EP", "DIFFUSION", "PERFUSION", "ADC", "MOSAIC", "T1 MAP", "T2 MAP", "FIELD_MAP"},
    "a projection or a subtraction": {"MIP", "MNIP", "MIN IP", "PROJECTION IMAGE", "SUB", "SUBTRACTION", "SCREEN SAVE"},
    "not of the brain": {"SPINE", "CSPINE", "TSPINE", "LSPINE", "NECK"},
}
_EXCLUDED_PATTERNS = {
    "a localiser": r"locali[sz]er|\w*scout|survey|loc|\d pl|\d plane|calibration|smartbrain",
    "another kind of sequence": r"dwi|dti|diff\w*|adc|trace\w*|bold|fmri|perf\w*|asl|dsc|dce|swi|swan|t2 ?\*"
    r"|t2 ?star\w*|hemo|tof|mra|mrv|angio\w*|mip|map|stir|dir|ciss|fiesta|ci3d|sub(?! \d)|subtraction"
    r"|field ?map\w*|fmap|inv ?[12]",
    "not a magnitude image": r"ph|phase|real|imag|imaginary",
    "not of the brain": r"[ctl]?spine|cervical|neck|orbits?|iac|pituitary|sella",
}
_NAME_PATTERNS = {  # in order of precedence: a "T1 FLAIR" is a T1, and a "T2 FLAIR" is a FLAIR
    Contrast.T1: r"(?:[23]d|ax|sag|cor|tra|ce|gd|\w)?t1(?!\d)\w*|\w*mp ?2?rage\w*|\w*spgr|bravo|tfe",
    Contrast.FLAIR: r"\w*flair\w*|dark fluid|darkfluid|da fl|t2f",
    Contrast.T2: r"(?:[23]d|ax|sag|cor|tra|\w)?t2(?!\d)\w*",
}
_PLAIN_WORD_PATTERN = re.compile(r"(?:[23]d)?(?:t[12]w?|flair)|[se]t[12]w|f?spgr|bravo|\d+|\+|c")
_POST_CONTRAST_PATTERN = (
    r"\w*post(?!erior)\w*|\w*gd|\w*gad\w*|ce|km|mdc|con|contrast|\+ ?c|c ?\+|t1w? ?(?:ce?|contrast)|ce?t1w?|\w*t1w?ce"
)
_PRE_CONTRAST_PATTERN = r"\w*pre|pre(?:gd|gad|con)\w*|nativ\w*|without|w ?o|non|no|sans|ohne"


class SequenceClassification(NamedTuple):
    """The evidence for a scan's contrast.

    Attributes:
        contrast: The most likely contrast, if any.
        open_contrasts: The contrasts that the voxels must choose from. If it is empty, `contrast` is conclusive, and
            None means that the scan is of another kind.
    """

    contrast: Contrast | None
    reason: str
    open_contrasts: frozenset[Contrast] = frozenset()


def find_exclusion(sequence: SequenceParameters) -> str:
    """Return the reason why the coded attributes of `sequence` exclude all contrasts, or an empty string."""
    if sequence.modality not in ("", "MR"):
        return "not MR"
    return next((reason for reason, keywords in _EXCLUDED_KEYWORDS.items() if sequence.keywords & keywords), "")


def classify_sequence(sequence: SequenceParameters) -> SequenceClassification:
    """Infer the contrast of `sequence` from its description, keywords, agent attributes, TR, TE and TI."""
    description = re.sub(r"[^\w+*]+|_", " ", sequence.description.lower())
    description = re.sub(r"\b(pre|post) ?op\w*", "", description)
    exclusions = (reason for reason, pattern in _EXCLUDED_PATTERNS.items() if _contains(description, pattern))
    if exclusion := find_exclusion(sequence) or next(exclusions, ""):
        return SequenceClassification(None, exclusion)
    timing_contrast = _classify_by_timing(sequence)
    times = {"TR": sequence.repetition_time, "TE": sequence.echo_time, "TI": sequence.inversion_time}
    timings = ", ".join(f"{name} {value:g}" for name, value in times.items() if value)
    if not isinstance(timing_contrast, Contrast | None):
        return SequenceClassification(None, f"{timing_contrast}: {timings}")

    named = [contrast for contrast, pattern in _NAME_PATTERNS.items() if _contains(description, pattern)]
    is_plain = all(map(is_known_word, re.findall(r"\w+|\+", description)))
    if {*named, timing_contrast} - {None} == {Contrast.T2, Contrast.FLAIR} and (
        timing_contrast is Contrast.FLAIR or (not sequence.inversion_time and (is_plain or timing_contrast))
    ):
        # FLAIR is T2-weighted, and some scanners omit the inversion time.
        return SequenceClassification(Contrast.FLAIR, timings or "by its name")
    if not (contrast := named[0] if named else timing_contrast):
        return SequenceClassification(None, "no contrast in its name or parameters", frozenset(Contrast))

    reason = timings or "by its name"
    open_contrasts: set[Contrast] = set()
    if timing_contrast and timing_contrast is not contrast:
        reason = f"named {contrast.label}, but has {timing_contrast.label} timings: {timings}"
        open_contrasts = {contrast, timing_contrast}
    elif not timing_contrast and (len(named) > 1 or not is_plain):
        open_contrasts = {*named, Contrast.FLAIR} if Contrast.T2 in named else set(named)
    elif contrast is Contrast.T1 and not (named and is_plain):  # a field map has the timings of a T1
        open_contrasts = {contrast}
    if contrast is Contrast.T1:
        contrast, agent_reason, is_conclusive = _classify_agent(description, sequence.has_contrast_agent)
        reason += agent_reason
        open_contrasts |= set() if is_conclusive else T1_WEIGHTED
    return SequenceClassification(
        contrast, reason, frozenset(open_contrasts | T1_WEIGHTED if open_contrasts & T1_WEIGHTED else open_contrasts)
    )


def is_known_word(word: str) -> bool:
    """Return whether the meaning of the lower-case `word` in a sequence description is known."""
    return (
        word in (*CONTRAST_ALIASES, *AGENT_WORDS, *NO_AGENT_WORDS, *PROCESSING_WORDS)
        or TECHNIQUE_PATTERN.fullmatch(word) is not None
        or _PLAIN_WORD_PATTERN.fullmatch(word) is not None
    )


def names_contrast(word: str) -> bool:
    """Return whether the lower-case `word` contains a contrast's name, as `3dt1gado` does and `pt1` does not."""
    return not re.match(r"pt\d|tfe", word) and any(re.fullmatch(pattern, word) for pattern in _NAME_PATTERNS.values())


def _contains(description: str, pattern: str) -> bool:
    return bool(re.search(rf"(?:(?<!\w)|(?=\+))(?:{pattern})(?!\w)", description))


def _classify_agent(description: str, has_agent: bool | None) -> tuple[Contrast, str, bool]:
    """Return T1 or T1c for a T1-weighted scan, a suffix for the reason, and whether the evidence is conclusive."""
    is_named_post = _contains(description, _POST_CONTRAST_PATTERN)
    if _contains(description, _PRE_CONTRAST_PATTERN):
        reason = ", named pre-contrast" + ", but has a contrast agent" * bool(has_agent)
        return Contrast.T1, reason, has_agent is False and not is_named_post
    if has_agent:
        return Contrast.T1C, ", with an agent", True
    if is_named_post:  # "post" alone can also refer to surgery or therapy
        return Contrast.T1C, "", _contains(description, r"t1w? post") or not _contains(description, "post")
    if has_agent is None:
        return Contrast.T1C, ", with an unrecognised agent", False
    return Contrast.T1, "", not _contains(description, r"c|\+")


def _classify_by_timing(sequence: SequenceParameters) -> Contrast | str | None:
    """Return the contrast for the timings of `sequence`, an unsupported contrast's name, or None if inconclusive."""
    repetition_time = sequence.repetition_time
    echo_time = sequence.echo_time
    inversion_time = sequence.inversion_time
    is_gradient_echo = "GR" in sequence.keywords and "SE" not in sequence.keywords
    if not echo_time:
        return None
    if is_gradient_echo and echo_time > 12:
        return "T2*-weighted"
    if 80 <= inversion_time < 350 and echo_time >= 25:
        return "STIR"
    if echo_time >= 60:
        return Contrast.FLAIR if inversion_time >= 1400 else Contrast.T2 if repetition_time >= 1000 else None
    if echo_time > 40 or not repetition_time:
        return None
    if repetition_time <= 1100 or inversion_time >= 350 or echo_time < 6:
        return Contrast.T1
    return (
        "proton density"
        if "IR" not in sequence.keywords and not is_gradient_echo and "t1" not in sequence.description.lower()
        else None
    )
