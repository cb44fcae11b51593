"""Loading of a subject's tumour labels, registered and in standard values."""

from collections.abc import Sequence
from dataclasses import replace

from recontrast.contrast import Contrast
from recontrast.datasets.labels import LabelScheme, resolve_label_scheme, standardize_labels
from recontrast.datasets.subject import Subject
from recontrast.preprocessing.exam import Exam
from recontrast.typing import PathLike
from recontrast.volume import Volume


def load_registered_labels(subject: Subject, exam: Exam) -> tuple[Volume, LabelScheme] | None:
    """Return the labels of `subject` with their stored values, registered to `exam`, and their scheme, or None."""
    if (seg := subject.load_seg()) is None:
        return None
    seg = exam.transform_labels(seg, subject.seg_reference)
    return seg, resolve_label_scheme(seg, subject.labels, subject_id=subject.id, t1c=exam.brains.get(Contrast.T1C))


def load_tumour_labels(subject: Subject, exam: Exam) -> tuple[Volume, LabelScheme] | None:
    """Apply `standardize_labels` to the result of `load_registered_labels`."""
    registered = load_registered_labels(subject, exam)
    return registered and standardize_labels(*registered)


def override_label_scheme(subjects: Sequence[Subject], labels: PathLike | None) -> list[Subject]:
    """Return `subjects` with the label scheme `labels`, a name or a `dataset.json`, unless it is None."""
    return [replace(subject, labels=str(labels)) if labels else subject for subject in subjects]
