"""The on-disk cache of preprocessed subjects. It is memory-mapped, so memory use is independent of the cohort size."""

import errno
import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recontrast.contrast import Contrast
from recontrast.datasets.labels import list_possible_schemes
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError, format_error
from recontrast.io.atomic import write_atomically
from recontrast.io.inputs import compute_content_digest
from recontrast.metrics.segmentation import get_tumour_regions
from recontrast.preprocessing import network_input
from recontrast.preprocessing.checks import Check
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.preprocessing.tumour_labels import load_tumour_labels
from recontrast.transforms.intensity import INTENSITY_MAX_INDEX
from recontrast.transforms.resample import resample_labels
from recontrast.utils.resources import get_cpu_count
from recontrast.volume import BoolArray, FloatArray

# Tumour region codes. The regions are nested: enhancing ⊂ core ⊂ whole tumour.
UNKNOWN = -1
HEALTHY = 0
WHOLE = 1
CORE = 2
ENHANCING = 3
REGION_COUNT = ENHANCING
UNDIVIDED = 4  # in the whole tumour, and it is unknown whether it is core or enhancing

_CACHE_VERSION = 4
_MAX_TUMOUR_VOXEL_COUNT = 256
_MAX_THREAD_COUNT = 8


@dataclass(frozen=True)
class CachedSubject:
    """A subject's `NetworkInput`, with the images stored on disk.

    Attributes:
        subject: The subject's source files.
        path: The `.npy` file of the images.
        intensity_statistics: (4, 16), 0 for missing contrasts.
        origin: The position of the first voxel, in mm from the brain's centre.
        tumour_voxels: (N, 3), a random sample of tumour voxel indices. Empty without tumour labels.
        fingerprints: The content hash of each acquired scan.
        allow: The input checks that were overridden in preprocessing.
        label_warning: Why only the whole tumour of the labels is used, if their scheme could not be determined.
    """

    subject: Subject
    path: Path
    intensity_statistics: FloatArray
    origin: FloatArray
    tumour_voxels: NDArray[np.int16]
    fingerprints: dict[Contrast, str]
    allow: Collection[Check] = ()
    label_warning: str = ""

    @property
    def id(self) -> str:
        """The subject's id."""
        return self.subject.id

    @property
    def acquired_mask(self) -> BoolArray:
        """A mask of shape (4,) that is True for the acquired contrasts."""
        return self.intensity_statistics[:, INTENSITY_MAX_INDEX] > 0

    def select_contrasts(self, contrasts: Collection[Contrast]) -> Self:
        """Return a copy that has only the scans of `contrasts`."""
        fingerprints = {contrast: value for contrast, value in self.fingerprints.items() if contrast in contrasts}
        statistics = self.intensity_statistics * [[contrast in fingerprints] for contrast in Contrast]
        return replace(self, intensity_statistics=statistics, fingerprints=fingerprints)

    def load_images(self) -> NDArray[np.float16]:
        """Memory-map the images (4, X, Y, Z). The map is not retained, since each one holds a file descriptor."""
        return np.load(self.path, mmap_mode="r")

    def load_regions(self) -> NDArray[np.int8]:
        """Memory-map the tumour region codes (X, Y, Z)."""
        return np.load(_get_regions_path(self.path), mmap_mode="r")


def encode_tumour_regions(labels: FloatArray) -> NDArray[np.int8]:
    """Convert BraTS 2023 `labels` to the code of the innermost tumour region of each voxel."""
    return np.sum(list(get_tumour_regions(labels).values()), axis=0, dtype=np.int8)


def build_cache(
    subjects: Sequence[Subject],
    directory: Path,
    allow: Collection[Check],
    on_subject_done: Callable[[], None],
    start_index: int = 0,
) -> list[CachedSubject]:
    """Preprocess the `subjects` that are not yet cached in `directory`, and return all entries in input order.

    Processing starts at `start_index` and wraps around, so that processes with different values rarely repeat work.

    Raises:
        RecontrastError: Some subjects are invalid. The message lists all of them; the valid ones remain cached.
    """

    def cache_subject(subject: Subject) -> CachedSubject | str:
        try:
            return _load_or_create_entry(subject, directory, allow)
        except RecontrastError as error:
            if isinstance(error, MemoryError) or getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EROFS):
                raise  # not a fault of the subject
            return f"{subject.id}: {format_error(error)}"

    results = []
    with ThreadPoolExecutor(min(get_cpu_count(), _MAX_THREAD_COUNT)) as executor:
        for result in executor.map(cache_subject, [*subjects[start_index:], *subjects[:start_index]]):
            results.append(result)
            on_subject_done()
    results = results[-start_index:] + results[:-start_index]
    if errors := [result for result in results if isinstance(result, str)]:
        listing = "".join(f"\n({number}) {error}" for number, error in enumerate(errors, 1))
        raise RecontrastError(f"invalid subjects, {len(errors)} of {len(subjects)}; correct or remove them:{listing}")
    return [result for result in results if isinstance(result, CachedSubject)]


def _load_or_create_entry(subject: Subject, directory: Path, allow: Collection[Check]) -> CachedSubject:
    if subject.problem:
        raise RecontrastError(subject.problem)
    images_path = directory / f"{_compute_cache_key(subject, allow)}.npy"
    metadata_path = images_path.with_suffix(".json")
    try:
        for path in (images_path, _get_regions_path(images_path)):
            np.load(path, mmap_mode="r")
        metadata = json.loads(metadata_path.read_bytes())
    except (OSError, ValueError, EOFError):  # the entry is missing or corrupt
        _write_entry(subject, images_path, metadata_path, allow)
        metadata = json.loads(metadata_path.read_bytes())
    return CachedSubject(
        subject,
        images_path,
        np.array(metadata["profile"], np.float32),
        np.array(metadata["origin"], np.float32),
        np.array(metadata["tumour"], np.int16),
        {Contrast(name): value for name, value in metadata["fingerprints"].items()},
        allow,
        metadata["label_warning"],
    )


def _get_regions_path(images_path: Path) -> Path:
    return images_path.with_suffix(".regions.npy")


def _compute_cache_key(subject: Subject, allow: Collection[Check]) -> str:
    locations = (*subject.files.items(), *subject.synthetic.items())
    digests = [(kind, compute_content_digest(location)) for kind, location in locations]
    key_fields: list[object] = [_CACHE_VERSION, network_input.PREPROCESSING_VERSION, sorted(allow), digests]
    if subject.seg:
        schemes = list_possible_schemes(Path(str(subject.seg)), subject.labels, subject.id)
        key_fields += [subject.seg_reference, [sorted(scheme.tissues.items()) for scheme in schemes]]
    return hashlib.sha256(json.dumps(key_fields).encode()).hexdigest()[:20]


def _write_entry(subject: Subject, images_path: Path, metadata_path: Path, allow: Collection[Check]) -> None:
    exam = preprocess_subject(subject.get_scan_locations(), subject.mask, allow, cache=images_path.parent)
    inputs = network_input.build_network_input(exam)
    regions = np.full(inputs.images.shape[1:], UNKNOWN, np.int8)
    label_warning = ""
    if tumour_labels := load_tumour_labels(subject, exam):
        segmentation, scheme = tumour_labels
        labels = resample_labels(segmentation, regions.shape, inputs.affine)
        regions = encode_tumour_regions(labels) if scheme.has_subregions else (labels > 0) * np.int8(UNDIVIDED)
        label_warning = scheme.warning
    tumour_voxels = np.random.default_rng(0).permutation(np.argwhere(regions >= WHOLE))[:_MAX_TUMOUR_VOXEL_COUNT]
    metadata = {
        "profile": inputs.intensity_statistics.tolist(),
        "origin": inputs.origin.tolist(),
        "tumour": tumour_voxels.tolist(),
        "label_warning": label_warning,
        "fingerprints": {contrast: exam.original_scans[contrast].compute_fingerprint() for contrast in exam.scans},
    }
    write_atomically(
        {
            images_path: lambda path: np.save(path, inputs.images.astype(np.float16)),
            _get_regions_path(images_path): lambda path: np.save(path, np.ascontiguousarray(regions)),
            metadata_path: lambda path: path.write_text(json.dumps(metadata), encoding="utf-8"),
        },
        overwrite=True,
    )
