"""Classification of files by the entities, suffixes and inheritance principle of BIDS."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from recontrast.contrast import Contrast
from recontrast.datasets.candidate import ScanCandidate, parse_sidecar_sequence, read_sidecar
from recontrast.datasets.filenames import strip_extension
from recontrast.datasets.sequences import T1_WEIGHTED, SequenceClassification, classify_sequence, find_exclusion
from recontrast.io.bids import LABEL_PATTERN
from recontrast.io.dicom.parameters import SequenceParameters, parse_contrast_agent

_NAME_PATTERN = re.compile(rf"(?:[a-z]+-{LABEL_PATTERN}_)*[A-Za-z0-9]+")
_CONTRAST_SUFFIXES = {"T1w": Contrast.T1, "T2w": Contrast.T2, "FLAIR": Contrast.FLAIR}
_OTHER_SUFFIX_PATTERN = re.compile(
    r"\w+map|PD\w*|T2star\w*|T1rho|UNIT1|inplaneT[12]|angio|defacemask|FLASH|IRT1|ME(GRE|SE)|MP2RAGE|MPM|MT[RS]|VFA"
    r"|probseg|bold(ref)?|sbref|dwi|asl|m0scan|epi|magnitude[12]?|phase(diff|[12])?|pet|[cC][tT]"
)
_OTHER_DATATYPES = ("func", "dwi", "fmap", "perf", "pet", "mrs", "micr")
_NON_RAW_DIRECTORIES = ("derivatives", "sourcedata")
_TUMOUR_PATTERN = re.compile(r"(?i)tumou?r|glio|gbm|brats")


class BidsName(NamedTuple):
    """The key-value entities and the suffix of a file name."""

    entities: dict[str, str]
    suffix: str


def parse_bids_name(stem: str) -> BidsName | None:
    """Parse `stem`, such as `sub-01_ce-gad_T1w`, or return None if it does not have that form."""
    if not _NAME_PATTERN.fullmatch(stem):
        return None
    *pairs, suffix = stem.split("_")
    return BidsName(dict(pair.split("-") for pair in pairs), suffix)


class BidsReader:
    """Classifies the BIDS files under `root`, and caches the metadata of each directory."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self._list_sidecars: Callable[[Path], list[tuple[BidsName, Path]]] = cache(_list_sidecars)
        self._is_dataset = cache(lambda directory: (directory / "dataset_description.json").exists())

    def find_non_raw_directory(self, directory: Path) -> Path | None:
        """Return the `derivatives` or `sourcedata` directory below the root that contains `directory`, if any."""
        ancestor = self._root
        for part in directory.absolute().relative_to(self._root).parts:
            if part in _NON_RAW_DIRECTORIES and self._is_dataset(ancestor):
                return ancestor / part
            ancestor /= part
        return None

    def classify_file(self, path: Path) -> ScanCandidate | None:
        """Classify `path`, or return None if its name has no `sub` entity or no suffix that BIDS defines."""
        name = parse_bids_name(strip_extension(path.name))
        if not name or "sub" not in name.entities:
            return None
        entities, suffix = name
        subject = "_".join(f"{key}-{entities[key]}" for key in ("sub", "ses") if key in entities)
        non_raw_directory = self.find_non_raw_directory(path.parent)
        subject_directories = (parent for parent in path.absolute().parents if parent.name == f"sub-{entities['sub']}")
        dataset_directory = (non_raw_directory or next(subject_directories, path.absolute())).parent
        candidate = ScanCandidate(subject, None, path, "by its name", dataset_directory, has_explicit_id=True)
        if path.parent.name in _OTHER_DATATYPES:
            return candidate.exclude(f"BIDS datatype {path.parent.name}")
        if _OTHER_SUFFIX_PATTERN.fullmatch(suffix):
            return candidate.exclude(f"BIDS suffix {suffix}")
        if entities.get("part", "mag") != "mag":
            return candidate.exclude("not a magnitude image")
        if non_raw_directory and entities.get("space", "orig") not in ("orig", "T1w"):
            return candidate.exclude(f"in space {entities['space']}")
        if suffix not in (*_CONTRAST_SUFFIXES, "mask", "dseg"):
            return None
        fields = self._read_metadata(path, name, dataset_directory)
        if suffix in _CONTRAST_SUFFIXES:
            return _classify_scan(candidate, name, fields)
        return _classify_annotation(candidate, name, fields)

    def _read_metadata(self, path: Path, name: BidsName, dataset_directory: Path) -> dict[str, Any]:
        """Merge the sidecars that apply to `path`, from `dataset_directory` down. The most specific value wins."""
        fields: dict[str, Any] = {}
        for directory in reversed(path.absolute().parents):
            if directory.is_relative_to(dataset_directory):
                for (entities, suffix), sidecar_path in self._list_sidecars(directory):
                    if suffix == name.suffix and entities.items() <= name.entities.items():
                        fields |= read_sidecar(sidecar_path)
        return fields


def _list_sidecars(directory: Path) -> list[tuple[BidsName, Path]]:
    sidecars = [(name, path) for path in directory.glob("*.json") if (name := parse_bids_name(path.stem))]
    return sorted(sidecars, key=lambda sidecar: (len(sidecar[0].entities), sidecar[1]))


def _classify_scan(candidate: ScanCandidate, name: BidsName, fields: dict[str, Any]) -> ScanCandidate:
    """Classify by the suffix, the `ce` entity and the agent fields. Free-text labels can only leave T1c open."""
    sequence = parse_sidecar_sequence(fields)
    candidate = replace(candidate, sequence=sequence, patient_id=str(fields.get("PatientID") or ""))
    if exclusion := find_exclusion(sequence):
        return candidate.exclude(exclusion)
    if (contrast := _CONTRAST_SUFFIXES[name.suffix]) is not Contrast.T1:
        return replace(candidate, kind=contrast)
    has_named_agent = parse_contrast_agent({"ContrastBolusAgent": name.entities.get("ce")})
    if has_named_agent or sequence.has_contrast_agent:
        reason = "by its name" if has_named_agent else "its sidecar lists a contrast agent"
        return replace(candidate, kind=Contrast.T1C, reason=reason)
    if has_named_agent is None or sequence.has_contrast_agent is None:
        return candidate.with_classification(SequenceClassification(Contrast.T1C, "an unrecognised agent", T1_WEIGHTED))
    free_text = f"T1 {name.entities.get('acq', '')} {sequence.description}"
    hint = classify_sequence(SequenceParameters(free_text))
    is_open = hint.contrast is not Contrast.T1 or hint.open_contrasts
    open_contrasts = T1_WEIGHTED if is_open else frozenset()
    return candidate.with_classification(SequenceClassification(Contrast.T1, "by its name", open_contrasts))


def _classify_annotation(candidate: ScanCandidate, name: BidsName, fields: dict[str, Any]) -> ScanCandidate:
    """Accept a `mask` only of the brain, and a `dseg` only of a tumour."""
    descriptors = [name.entities[key] for key in ("label", "seg", "atlas", "desc") if key in name.entities]
    if name.suffix == "dseg":
        if not _TUMOUR_PATTERN.search(" ".join(descriptors)):
            return candidate.exclude("a BIDS segmentation that is not named as a tumour's")
        return replace(candidate, kind="seg")
    mask_type = str(fields.get("Type") or name.entities.get("label") or next(iter(descriptors), ""))
    if mask_type.lower() not in ("", "brain"):
        return candidate.exclude(f"a mask of {mask_type}, not of the brain")
    return replace(candidate, kind="mask", needs_voxels=not mask_type)
