"""Label schemes: the tissue that each value of a tumour label volume denotes."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import numpy as np

from recontrast.datasets.nnunet import DATASET_FILE_NAME
from recontrast.errors import RecontrastError, UsageError
from recontrast.io.bids import read_json
from recontrast.transforms.resample import resample_to_reference
from recontrast.typing import PathLike
from recontrast.volume import Volume, compute_bounding_box


class Tissue(StrEnum):
    """The meaning of a label value. `TUMOUR` is tumour of an unspecified subregion."""

    ENHANCING = "enhancing"
    NECROSIS = "necrosis"
    NON_ENHANCING = "non-enhancing"
    CYST = "cyst"
    OEDEMA = "oedema"
    CAVITY = "cavity"
    BACKGROUND = "background"
    TUMOUR = "tumour"


@dataclass(frozen=True)
class LabelScheme:
    """A mapping from positive label values to tissues.

    Attributes:
        name: A key of `LABEL_SCHEMES`, or `dataset.json`.
        tissues: The tissue of each value. If it is empty, every positive value is `Tissue.TUMOUR`.
        warning: Why only the whole tumour is known, if the scheme could not be determined.
    """

    name: str
    tissues: Mapping[int, Tissue]
    warning: str = ""

    @property
    def has_subregions(self) -> bool:
        """Whether the tumour core and the enhancing tumour are known."""
        return bool(self.tissues) and Tissue.TUMOUR not in self.tissues.values()

    def defines_values(self, values: Collection[float]) -> bool:
        """Return whether each of the positive label `values` has a tissue."""
        return not self.tissues or all(value in self.tissues for value in values)


LABEL_SCHEMES = {
    name: LabelScheme(name, tissues)
    for name, tissues in {
        "brats2015": {1: Tissue.NECROSIS, 2: Tissue.OEDEMA, 3: Tissue.NON_ENHANCING, 4: Tissue.ENHANCING},
        "brats2021": {1: Tissue.NECROSIS, 2: Tissue.OEDEMA, 4: Tissue.ENHANCING},
        "brats2023": {1: Tissue.NECROSIS, 2: Tissue.OEDEMA, 3: Tissue.ENHANCING},
        "brats2024": {1: Tissue.NECROSIS, 2: Tissue.OEDEMA, 3: Tissue.ENHANCING, 4: Tissue.CAVITY},
        "brats-ped2024": {1: Tissue.ENHANCING, 2: Tissue.NON_ENHANCING, 3: Tissue.CYST, 4: Tissue.OEDEMA},
        "decathlon": {1: Tissue.OEDEMA, 2: Tissue.NON_ENHANCING, 3: Tissue.ENHANCING},
        "whole": {},
    }.items()
}
BRATS = LABEL_SCHEMES["brats2023"]
"""The scheme that scoring and training convert all labels to."""
WHOLE_TUMOUR = LABEL_SCHEMES["whole"]

LabelSchemeSource = LabelScheme | PathLike
"""A scheme, the name of one, or the path of a `dataset.json` or of its directory."""

# The first match applies. Separators are optional, because BIDS names omit them.
_COLLECTION_SCHEMES = {
    r"VSD\.Brain|brats_?(2013|tcia\d*)_?pat": ("brats2015",),
    r"^(?-i:BRATS)_\d{3}(?!\d)": ("decathlon",),
    r"BraTS-?MEN-?RT": ("whole",),
    r"BraTS-?PEDs?-?\d{5}": ("brats2023", "brats-ped2024"),
    r"BraTS-?GLI-?\d{5}-?1\d\d|BraTS-?MET-?\d{5}": ("brats2024",),
    r"BraTS-?(GLI|SSA|MEN|GoAT)-?\d{5}": ("brats2023",),
    r"BraTS(1[789]|20)_?(2013|[a-z])|BraTS2021_?\d{5}|UCSF-?PDGM-?\d|UPENN-?GBM-?\d": ("brats2021",),
}
# The first match applies, to a lower-case name in which punctuation is replaced by spaces.
_TISSUE_PATTERNS = {
    r"^(background|ignore)$": Tissue.BACKGROUND,
    r"cavity|^rc$": Tissue.CAVITY,
    r"edema|flair|^(ed|snfh)$": Tissue.OEDEMA,
    r"necro|^ncr\b": Tissue.NECROSIS,
    r"\b(non|not|un) ?(contrast )?enhanc|^(net|netc|nc)$": Tissue.NON_ENHANCING,
    r"cyst|^cc$": Tissue.CYST,
    r"enhanc|^et$": Tissue.ENHANCING,
    r"\bcore\b|^tc$": Tissue.NON_ENHANCING,
}
_CORE_TISSUES = (Tissue.NON_ENHANCING, Tissue.NECROSIS, Tissue.CYST)
_MIN_ENHANCEMENT_RATIO = 1.05
_MAX_LISTED_VALUES = 8


def load_label_scheme(source: LabelSchemeSource) -> LabelScheme:
    """Return the scheme that `source` names or defines. Raise `UsageError` if it does neither."""
    if isinstance(source, LabelScheme):
        return source
    if scheme := LABEL_SCHEMES.get(str(source).strip().lower()):
        return scheme
    path = Path(source).expanduser()
    path = path / DATASET_FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise UsageError(
            f"a label scheme must be one of {', '.join(LABEL_SCHEMES)}, or a {DATASET_FILE_NAME}, got {str(source)!r}"
        )
    if scheme := read_label_scheme(path):
        return scheme
    raise UsageError(f'{path}: "labels" is missing; expected the {DATASET_FILE_NAME} of an nnU-Net dataset or model')


def read_label_scheme(path: Path) -> LabelScheme | None:
    """Read the scheme in the `dataset.json` at `path`, or return None if it has no `labels`.

    The Decathlon maps values to names. nnU-Net maps names to values, or to the lists of values of nested regions.
    """
    entries = read_json(path).get("labels")
    if not entries or not isinstance(entries, dict):
        return None
    regions = []
    for key, entry in entries.items():
        name, values = (str(entry), key) if key.strip().isdecimal() else (key, entry)
        texts = [str(value).strip() for value in (values if isinstance(values, list) else [values])]
        if not all(re.fullmatch(r"[0-9]{1,5}", text) for text in texts):
            raise RecontrastError(f"{path}: the label {name!r} must be an integer or a list of them, got {values!r}")
        regions.append((" ".join(re.split(r"[\W_]+", name.lower())).strip(), {int(text) for text in texts} - {0}))
    has_core_region = any(re.search(r"\bcore$|^tc$", name) for name, _ in regions)
    tissues: dict[int, Tissue] = {}
    for name, region_values in sorted(regions, key=lambda region: (-len(region[1]), not _is_whole_tumour(region[0]))):
        matches = (tissue for pattern, tissue in _TISSUE_PATTERNS.items() if re.search(pattern, name))
        default = Tissue.OEDEMA if has_core_region and _is_whole_tumour(name) else Tissue.TUMOUR
        tissues |= dict.fromkeys(region_values, next(matches, default))  # an inner region replaces an outer one
    unspecified = sorted(value for value, tissue in tissues.items() if tissue is Tissue.TUMOUR)
    reason = f"{DATASET_FILE_NAME} names no known subregion for the labels {_format_values(unspecified)}"
    return LabelScheme(DATASET_FILE_NAME, tissues, _format_warning(reason) if unspecified else "")


def _is_whole_tumour(name: str) -> bool:
    return bool(re.search(r"\bwhole\b|^wt$", name))


def resolve_label_scheme(
    labels: Volume, source: LabelSchemeSource | None = None, *, subject_id: str = "", t1c: Volume | None = None
) -> LabelScheme:
    """Determine the scheme of `labels` from `source`, from their `dataset.json`, or from their collection.

    Args:
        labels: A label volume. Its `name` is its path, if it has one.
        source: The scheme that the user or the cohort specifies.
        subject_id: Identifies the collection, if neither the name of the file nor that of its directory does.
        t1c: The acquired T1c, registered to `labels`. It separates the two schemes that share BraTS-PED's ids.

    Returns:
        The scheme. If it is ambiguous, one that has only the whole tumour, and a `warning`.

    Raises:
        RecontrastError: `labels` has a value that `source` or its `dataset.json` does not define.
    """
    values = _get_label_values(labels)
    path = Path(labels.name)
    if scheme := _find_declared_scheme(path, source):
        if not scheme.defines_values(values):
            raise RecontrastError(
                f"{labels.name}: it has the labels {_format_values(values)}, but the scheme {scheme.name} defines "
                f"{_format_values(sorted(scheme.tissues))}; name the correct label scheme"
            )
        return scheme
    collection_schemes = _get_collection_schemes(path, subject_id)
    candidates = [scheme for scheme in collection_schemes if scheme.defines_values(values)]
    if len(candidates) > 1 and t1c is not None:
        t1c = resample_to_reference(t1c, labels)
        candidates = [scheme for scheme in candidates if _is_enhancement_visible(labels, scheme, t1c)] or candidates
    if len(candidates) == 1 or (candidates and not values):
        return candidates[0]
    names = " or ".join(scheme.name for scheme in candidates or collection_schemes)
    if candidates:
        reason = f"the label scheme may be {names}"
    elif collection_schemes:
        reason = f"the labels {_format_values(values)} contradict the collection's scheme, {names}"
    else:
        reason = "the label scheme is unknown"
    return replace(WHOLE_TUMOUR, warning=_format_warning(reason))


def list_possible_schemes(path: Path, source: LabelSchemeSource | None, subject_id: str) -> list[LabelScheme]:
    """Return the schemes that `resolve_label_scheme` selects from for the label file `path`, without reading it."""
    scheme = _find_declared_scheme(path, source)
    return [scheme] if scheme else _get_collection_schemes(path, subject_id)


def _find_declared_scheme(path: Path, source: LabelSchemeSource | None) -> LabelScheme | None:
    """Load `source`, or else the `dataset.json` beside the label file `path` or beside its `labelsTr` directory."""
    if source:
        return load_label_scheme(source)
    if not path.is_file():
        return None
    directory = path.absolute().parent
    directories = [directory, directory.parent] if directory.name.startswith("labels") else [directory]
    paths = (candidate / DATASET_FILE_NAME for candidate in directories)
    return next(filter(None, (read_label_scheme(candidate) for candidate in paths if candidate.is_file())), None)


def _get_collection_schemes(path: Path, subject_id: str) -> list[LabelScheme]:
    """Return the schemes of the collection whose id is in the name of `path`, of its directory, or in `subject_id`."""
    for name in (path.name, path.parent.name, subject_id):
        for pattern, scheme_names in _COLLECTION_SCHEMES.items():
            if re.search(pattern, name, re.IGNORECASE):
                return [LABEL_SCHEMES[scheme_name] for scheme_name in scheme_names]
    return []


def _is_enhancement_visible(labels: Volume, scheme: LabelScheme, t1c: Volume) -> bool:
    """Return whether `t1c` is brighter in the enhancing label of `scheme` than in the other labels and the brain."""
    enhancing_mask = np.isin(labels.data, _get_tissue_values(scheme, Tissue.ENHANCING))
    masks = (enhancing_mask, (labels.data > 0) & ~enhancing_mask, t1c.data > 0)
    if not all(mask.any() for mask in masks):
        return False
    enhancing_mean, *other_means = (float(t1c.data[mask].mean()) for mask in masks)
    return enhancing_mean > _MIN_ENHANCEMENT_RATIO * max(other_means)


def convert_labels(labels: Volume, source: LabelScheme, target: LabelScheme = BRATS) -> Volume:
    """Convert `labels` from the values of `source` to those of `target`. A tissue that `target` lacks becomes 0.

    Raises:
        RecontrastError: `target` has subregions that `source` does not specify, or several of unknown meaning.
    """
    if source.tissues == target.tissues and source.tissues:
        return labels
    converted = np.zeros_like(labels.data)
    if not (labelled_mask := labels.data > 0).any():
        return labels.with_data(converted)
    box = compute_bounding_box(labelled_mask)
    for value, tissue in (source.tissues or {0: Tissue.TUMOUR}).items():
        mask = labels.data[box] == value if value else labelled_mask[box]
        if not mask.any():
            continue
        if (target_value := _get_target_value(tissue, target)) is None:
            reason = source.warning or target.warning or f"the scheme {source.name} has only the whole tumour"
            raise RecontrastError(f"{labels.name}: its labels cannot be converted to those of {target.name}: {reason}")
        converted[box][mask] = target_value
    return labels.with_data(converted)


def standardize_labels(labels: Volume, scheme: LabelScheme) -> tuple[Volume, LabelScheme]:
    """Convert `labels` to `BRATS`, or to a binary mask if `scheme` has no subregions. Return them and their scheme."""
    target = BRATS if scheme.has_subregions else replace(WHOLE_TUMOUR, warning=scheme.warning)
    return convert_labels(labels, scheme, target), target


def _get_target_value(tissue: Tissue, target: LabelScheme) -> int | None:
    """Return the value of `tissue` in `target`, or None if it cannot be determined."""
    if tissue in (Tissue.CAVITY, Tissue.BACKGROUND):
        return next(iter(_get_tissue_values(target, Tissue.CAVITY)), 0) if tissue is Tissue.CAVITY else 0
    if not target.has_subregions:
        values = [value for value, other in target.tissues.items() if other not in (Tissue.CAVITY, Tissue.BACKGROUND)]
        return None if len(values) > 1 else next(iter(values), 1)
    if tissue is Tissue.TUMOUR:
        return None
    substitutes = (tissue, *_CORE_TISSUES) if tissue in _CORE_TISSUES else (tissue,)
    return next((value for substitute in substitutes for value in _get_tissue_values(target, substitute)), 0)


def _get_tissue_values(scheme: LabelScheme, tissue: Tissue) -> list[int]:
    return sorted(value for value, other in scheme.tissues.items() if other is tissue)


def _get_label_values(labels: Volume) -> list[float]:
    data = labels.data.ravel(order="K")
    return np.unique(data[data > 0]).tolist()


def _format_values(values: Collection[float]) -> str:
    texts = [f"{value:g}" for value in list(values)[:_MAX_LISTED_VALUES]]
    return ", ".join([*texts, "…"] if len(values) > len(texts) else texts)


def _format_warning(reason: str) -> str:
    return f"only the whole tumour is used, because {reason}"
