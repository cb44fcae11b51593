"""The files of one subject."""

from dataclasses import dataclass, field

from recontrast.contrast import Contrast
from recontrast.datasets.filenames import IMAGE_KINDS, ImageKind, split_session
from recontrast.errors import RecontrastError
from recontrast.io.bids import make_bids_prefix
from recontrast.io.location import Location
from recontrast.io.reader import load
from recontrast.volume import Volume


@dataclass(frozen=True)
class UnusedFile:
    """An image that is not assigned to any column of its subject.

    Attributes:
        possible_contrasts: The contrasts that it may be an acquisition of, and that must not be synthesised.
    """

    location: Location
    reason: str
    possible_contrasts: frozenset[Contrast] = frozenset()


@dataclass(frozen=True)
class Subject:
    """One exam: its acquired scans, and optionally its tumour labels and brain mask.

    Attributes:
        synthetic: Scans with a synthetic label, for contrasts that were not acquired.
        ambiguous: Candidates that the user must confirm or select from.
        problem: The reason why the subject is unusable, or an empty string.
        reasons: The reason why each file was selected.
        patient: The ID that all sessions of one patient have in common. By default, it is parsed from `id`.
        session: The label of this exam among those of `patient`, if any.
        unused: The images of this exam that are not assigned.
        labels: The name of the label scheme of `seg`, or the path of the `dataset.json` that defines it.
        seg_reference: The scan that `seg` was drawn on, if known.
    """

    id: str
    scans: dict[Contrast, Location]
    seg: Location | None = None
    mask: Location | None = None
    synthetic: dict[Contrast, Location] = field(default_factory=dict)
    ambiguous: dict[ImageKind, list[Location]] = field(default_factory=dict)
    problem: str = ""
    reasons: tuple[str, ...] = ()
    patient: str = ""
    session: str | None = None
    unused: tuple[UnusedFile, ...] = ()
    labels: str | None = None
    seg_reference: Contrast | None = None

    def __post_init__(self) -> None:
        if not self.patient:
            patient, session = split_session(self.id)
            object.__setattr__(self, "patient", patient)
            object.__setattr__(self, "session", self.session or session)
        if self.seg and not self.seg_reference and Contrast.T1C in self.scans and "brats" in self.id.lower():
            object.__setattr__(self, "seg_reference", Contrast.T1C)  # BraTS registers all scans to the T1c

    @property
    def bids_prefix(self) -> str:
        """The prefix of output names, such as `sub-P04_ses-baseline`. The functions of `io.bids` accept it as an ID."""
        return make_bids_prefix(self.patient, self.session)

    @property
    def files(self) -> dict[ImageKind, Location]:
        """The locations of the acquired scans, labels and mask, by image kind."""
        locations = (*map(self.scans.get, Contrast), self.seg, self.mask)
        return {kind: location for kind, location in zip(IMAGE_KINDS, locations, strict=True) if location}

    @property
    def is_empty(self) -> bool:
        """Whether it has only unused files, none of which may be a contrast."""
        return not (self.scans or self.synthetic or self.problem)

    def get_scan_locations(self) -> dict[Contrast, Location]:
        """Return the acquired and synthetic scans by contrast. Raise `RecontrastError` if `problem` is set."""
        if self.problem:
            raise RecontrastError(self.problem)
        locations = self.synthetic | self.scans
        return {contrast: locations[contrast] for contrast in Contrast if contrast in locations}

    def load_mask(self) -> Volume | None:
        """Load the brain mask, or return None if there is none."""
        return load(self.mask) if self.mask else None

    def load_seg(self) -> Volume | None:
        """Load the tumour labels, or return None if there are none."""
        return load(self.seg) if self.seg else None
