"""Measure how often preprocessing rejects mislabelled scans, two patients' scans, and correct exams.

    python benchmarks/input_checks.py CORPUS [--splits val val2 external] [--pair-count 4]

Prints Markdown. The splits are held out of the classifier's training.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from timing import print_table

import recontrast
from recontrast import Contrast, Volume
from recontrast.preprocessing.content_checks import find_contrast_problem
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.preprocessing.scan_statistics import compute_scan_statistics
from recontrast.transforms.classification import classify_scan
from recontrast.transforms.intensity import extract_brain

Scans = dict[Contrast, Volume]

_BLOCK_SHAPES = {"1 mm": (1, 1, 1), "2 mm": (2, 2, 2), "5 mm slices": (1, 1, 5)}
_T1_CONFUSIONS = ({Contrast.T1, Contrast.T1C}, {Contrast.T1, Contrast.FLAIR})


def average_blocks(scan: Volume, block_shape: tuple[int, int, int]) -> Volume:
    """Simulate a coarser acquisition by averaging `scan` over blocks of `block_shape` voxels."""
    counts = np.floor_divide(scan.shape, block_shape)
    data = scan.data[*map(slice, counts * block_shape)]
    data = data.reshape(np.column_stack([counts, block_shape]).ravel()).mean(axis=(1, 3, 5))
    return Volume(data, scan.affine @ from_matvec(np.diag(block_shape), (np.array(block_shape) - 1) / 2), scan.name)


def try_preprocessing(scans: Scans, mask: Volume | None = None) -> Exam | str:
    """Return the exam of `scans`, or the message with which they are rejected."""
    try:
        return preprocess_subject(scans, mask)
    except recontrast.RecontrastError as error:
        return str(error)


def measure_subject(scans: Scans) -> Iterator[tuple[str, bool]]:
    """Yield a table row's name and an outcome for the correct exam, and for every scan under every label."""
    exam = try_preprocessing(scans)
    yield "Correct exams: rejected", isinstance(exam, str)
    if isinstance(exam, Exam):
        yield "Correct exams: moved or flagged", bool(exam.notes)
    if message := exam if isinstance(exam, str) else exam.notes:
        print(f"<!-- {next(iter(scans.values())).name}: {message} -->", flush=True)
    for actual, scan in scans.items():
        brain = exam.brains[actual] if isinstance(exam, Exam) else extract_brain(scan.to_canonical())
        classification = classify_scan(brain)  # once, instead of one preprocessing per label
        statistics = compute_scan_statistics(brain)
        for declared in Contrast:
            is_rejected = find_contrast_problem(scan.name, classification, declared, statistics) is not None
            if declared is actual:
                yield "Correct scans: rejected as another contrast", is_rejected
            elif {actual, declared} in _T1_CONFUSIONS:
                yield "T1 as T1c or FLAIR, and the reverse: rejected", is_rejected
            else:
                yield "Other wrong labels: rejected", is_rejected


def measure_pair(t1: Volume, contrast: Contrast, other_scan: Volume) -> Iterator[tuple[str, bool]]:
    """Yield whether `t1` with another patient's scan of `contrast` is rejected as such, without and with a mask."""
    for row, mask in (("Two patients: rejected", None), ("Two patients with one mask: rejected", t1)):
        exam = try_preprocessing({Contrast.T1: t1, contrast: other_scan}, mask)
        yield row, isinstance(exam, str) and "same patient" in exam


def measure_split(directory: Path, pair_count: int) -> None:
    """Print the table of the subjects in `directory`. The first `pair_count` consecutive subjects are also mixed."""
    outcomes = defaultdict(lambda: defaultdict(list))
    other_contrasts = itertools.cycle([Contrast.T2, Contrast.FLAIR, Contrast.T1C])
    previous_t1 = {}
    for index, subject in enumerate(recontrast.scan(directory)):
        originals = {contrast: recontrast.load(path).to_canonical() for contrast, path in subject.scans.items()}
        other_contrast = next(other_contrasts)
        for resolution, block_shape in _BLOCK_SHAPES.items():
            scans = {contrast: average_blocks(scan, block_shape) for contrast, scan in originals.items()}
            results = list(measure_subject(scans))
            if 0 < index <= pair_count:
                results += measure_pair(previous_t1[resolution], other_contrast, scans[other_contrast])
            previous_t1[resolution] = scans[Contrast.T1]
            for row, outcome in results:
                outcomes[row][resolution].append(outcome)
    print_table(
        [directory.name, *_BLOCK_SHAPES],
        [
            [row, *(f"{sum(cells[resolution])} of {len(cells[resolution])}" for resolution in _BLOCK_SHAPES)]
            for row, cells in outcomes.items()
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--splits", nargs="+", default=["val", "val2", "external"])
    parser.add_argument("--pair-count", type=int, default=4, help="mixed pairs per split; each takes about 20 s")
    arguments = parser.parse_args()
    for split in arguments.splits:
        measure_split(arguments.corpus / split, arguments.pair_count)
