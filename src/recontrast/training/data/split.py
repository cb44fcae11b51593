"""The patient-level split of a cohort into training, paired and validation subjects."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from recontrast.contrast import Contrast, join_labels
from recontrast.datasets.filenames import get_patient_id
from recontrast.errors import RecontrastError
from recontrast.models.card import Direction, ModelCard
from recontrast.training.data.cache import CachedSubject
from recontrast.training.recipe import Recipe

_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_PATIENT_COUNT = 12
_MAX_LISTED_DUPLICATE_COUNT = 5


@dataclass(frozen=True)
class CohortSplit:
    """A validated split of a cohort.

    Attributes:
        training: All training subjects.
        paired: The subset of `training` that the supervised step samples.
        validation: Paired subjects whose patients are not in `training`.
        direction: The fixed source and target contrasts, if any.
        unsupervised: Whether the unsupervised step runs. It samples all of `training`.
        never_paired: The contrasts that are neither in `paired` nor supported by the initial model.
        notes: Messages about the split, for the user.
    """

    training: Sequence[CachedSubject]
    paired: Sequence[CachedSubject]
    validation: Sequence[CachedSubject]
    direction: Direction | None
    unsupervised: bool
    never_paired: Sequence[Contrast]
    notes: Sequence[str]

    @property
    def contrasts(self) -> list[Contrast]:
        """The contrasts that are trained on."""
        return _list_contrasts(self.training, self.direction)


def split_cohort(
    subjects: Sequence[CachedSubject],
    validation: Sequence[CachedSubject] | None,
    recipe: Recipe,
    paired_fraction: float = 1,
    initial_card: ModelCard | None = None,
) -> CohortSplit:
    """Split `subjects` by patient, and check that `recipe` can be trained on the result.

    Args:
        subjects: The cohort.
        validation: The validation subjects, or None to hold out patients from `subjects`.
        recipe: The training recipe.
        paired_fraction: The fraction of the patients with paired scans that the supervised step uses.
        initial_card: The card of the model to fine-tune, if any.
    """
    pretraining_subjects = initial_card.data.subjects if initial_card else []
    pretraining_fingerprints = {fingerprint for scans in pretraining_subjects for fingerprint in scans.values()}
    direction = _resolve_direction(recipe, _list_contrasts(subjects))
    notes = _describe_duplicates(subjects)
    if validation is None:
        subjects, validation = split_validation(subjects, _filter_paired(subjects, direction), pretraining_fingerprints)
    elif not (validation := _filter_paired(validation, direction)):
        raise RecontrastError(f"no validation subject can be scored; expected one with {_describe_pair(direction)}")
    require_disjoint_patients(subjects, validation, pretraining_fingerprints)

    paired = subsample_patients(_filter_paired(subjects, direction), paired_fraction)
    usable = [entry for entry in subjects if _list_contrasts([entry], direction)]
    unsupervised = recipe.unsupervised and _supports_unpaired_sampling(usable, direction)
    if not (paired or unsupervised):
        alternative = "two patients with different contrasts" if recipe.unsupervised else "--recipe dual-cyclegan"
        raise RecontrastError(f"no subject is paired; expected one with {_describe_pair(direction)}, or {alternative}")
    if recipe.unsupervised and not unsupervised:
        notes.append("The unsupervised step is disabled: it requires two patients with different contrasts")
    training = usable if unsupervised else paired
    if excluded_count := len(subjects) - len(training):
        notes.append(f"Subjects excluded: {excluded_count} without paired scans")

    trained_contrasts = _list_contrasts(training, direction)
    required_contrasts = (*direction.sources, *direction.targets) if direction else ()
    if missing := [contrast for contrast in required_contrasts if contrast not in trained_contrasts]:
        raise RecontrastError(f"no training subject has a {join_labels(missing)}; remove it from --from and --to")
    validation = _filter_paired([entry.select_contrasts(trained_contrasts) for entry in validation], direction)
    supervised_contrasts = {*_list_contrasts(paired), *(initial_card.contrasts if initial_card else ())}
    if never_paired := [contrast for contrast in trained_contrasts if contrast not in supervised_contrasts]:
        notes.append(f"No paired subject has {join_labels(never_paired)}: unsupervised training is far less accurate")
    return CohortSplit(training, paired, validation, direction, unsupervised, never_paired, notes)


def assign_patient_indices(subjects: Sequence[CachedSubject]) -> NDArray[np.int64]:
    """Return, for each of `subjects`, the index of the first subject of the same patient."""
    patients = DisjointSet(range(len(subjects)))
    index_by_key: dict[str, int] = {}
    for index, entry in enumerate(subjects):
        for key in _get_identity_keys(entry):
            patients.merge(index_by_key.setdefault(key, index), index)
    index_by_root: dict[int, int] = {}
    return np.array([index_by_root.setdefault(patients[index], index) for index in range(len(subjects))], np.int64)


def split_validation(
    subjects: Sequence[CachedSubject], paired: Sequence[CachedSubject], pretraining_fingerprints: Collection[str] = ()
) -> tuple[list[CachedSubject], list[CachedSubject]]:
    """Hold out 10% of the patients that have a paired subject: 1 to 12 patients, but never the only one.

    Args:
        subjects: The cohort.
        paired: The subset of `subjects` that can be scored.
        pretraining_fingerprints: The initial model's training scans. Their patients are never held out.

    Returns:
        The training subjects, and the paired subjects of the held-out patients. The split is not random.
    """
    patient_by_id = _map_ids_to_patients(subjects)
    pretraining_patients = {
        patient_by_id[entry.id]
        for entry in subjects
        if any(fingerprint in pretraining_fingerprints for fingerprint in entry.fingerprints.values())
    }
    patients = _sort_patients_by_hash(paired, patient_by_id)
    max_count = min(_MAX_VALIDATION_PATIENT_COUNT, max(len(patients) - 1, 0))
    held_out_count = min(max(round(_VALIDATION_FRACTION * len(patients)), 1), max_count)
    held_out = [patient for patient in patients if patient not in pretraining_patients][:held_out_count]
    training = [entry for entry in subjects if patient_by_id[entry.id] not in held_out]
    return training, [entry for entry in paired if patient_by_id[entry.id] in held_out]


def subsample_patients(subjects: Sequence[CachedSubject], fraction: float) -> list[CachedSubject]:
    """Return the `subjects` of `fraction` of the patients, at least one if `fraction` > 0. The subsets are nested."""
    patient_by_id = _map_ids_to_patients(subjects)
    patients = _sort_patients_by_hash(subjects, patient_by_id)
    selected = set(patients[: max(round(fraction * len(patients)), int(fraction > 0))])
    return [entry for entry in subjects if patient_by_id[entry.id] in selected]


def require_disjoint_patients(
    training: Sequence[CachedSubject],
    validation: Sequence[CachedSubject],
    pretraining_fingerprints: Collection[str] = (),
) -> None:
    """Raise if a patient or scan of `validation` is also in `training` or in `pretraining_fingerprints`."""
    training_id_by_key = {key: entry.id for entry in training for key in _get_identity_keys(entry)}
    for entry in validation:
        for key in _get_identity_keys(entry):
            if key in pretraining_fingerprints:
                raise RecontrastError(
                    f"the model passed as --init was trained on validation subject {entry.id}; remove it from --val"
                )
            if key in training_id_by_key:
                raise RecontrastError(
                    f"validation subject {entry.id} is the same patient as training subject "
                    f"{training_id_by_key[key]}; expected disjoint patients. Remove one of the two subjects."
                )


def find_duplicates(subjects: Sequence[CachedSubject]) -> dict[str, str]:
    """Map the id of each subject that repeats a scan of an earlier subject to the id of that earlier subject."""
    first_id_by_fingerprint: dict[str, str] = {}
    id_pairs = (
        (entry.id, first_id_by_fingerprint.setdefault(fingerprint, entry.id))
        for entry in subjects
        for fingerprint in entry.fingerprints.values()
    )
    return {duplicate: original for duplicate, original in id_pairs if duplicate != original}


def _map_ids_to_patients(subjects: Sequence[CachedSubject]) -> dict[str, int]:
    return {entry.id: patient for entry, patient in zip(subjects, assign_patient_indices(subjects), strict=True)}


def _get_identity_keys(entry: CachedSubject) -> list[str]:
    """Return the patient id and scan fingerprints of `entry`. Subjects with a common key are the same patient."""
    return [get_patient_id(entry.id), entry.subject.patient, *entry.fingerprints.values()]


def _sort_patients_by_hash(subjects: Sequence[CachedSubject], patient_by_id: dict[str, int]) -> list[int]:
    """Return the patient indices of `subjects`, sorted by the SHA-256 of each patient's first subject id."""
    first_ids = {patient_by_id[entry.id]: entry.id for entry in reversed(subjects)}
    return sorted(first_ids, key=lambda patient: hashlib.sha256(first_ids[patient].encode(errors="replace")).digest())


def _resolve_direction(recipe: Recipe, available: Sequence[Contrast]) -> Direction | None:
    """Return the direction of `recipe`. Unset sources or targets default to the remaining `available` contrasts."""
    if not (recipe.sources or recipe.targets):
        return None
    remaining = [contrast for contrast in available if contrast not in (*recipe.sources, *recipe.targets)]
    direction = Direction(sources=recipe.sources or remaining, targets=recipe.targets or remaining)
    if not (direction.sources and direction.targets):
        raise RecontrastError(
            f"the cohort has only {join_labels(available)}; expected at least one contrast each for --from and --to"
        )
    if missing := [contrast for contrast in (*direction.sources, *direction.targets) if contrast not in available]:
        raise RecontrastError(f"no subject has a {join_labels(missing)}; remove it from --from and --to")
    return direction


def _list_contrasts(subjects: Sequence[CachedSubject], direction: Direction | None = None) -> list[Contrast]:
    """Return the contrasts that occur in `subjects`, restricted to those of `direction`."""
    acquired = {contrast for entry in subjects for contrast in entry.fingerprints}
    allowed = (*direction.sources, *direction.targets) if direction else Contrast
    return [contrast for contrast in Contrast if contrast in allowed and contrast in acquired]


def _filter_paired(subjects: Sequence[CachedSubject], direction: Direction | None) -> list[CachedSubject]:
    """Return the `subjects` with all sources and one target of `direction`, or with two contrasts if it is None."""
    if direction is None:
        return [entry for entry in subjects if len(entry.fingerprints) > 1]
    with_sources = (entry for entry in subjects if entry.fingerprints.keys() >= set(direction.sources))
    return [entry for entry in with_sources if entry.fingerprints.keys() & direction.targets]


def _describe_pair(direction: Direction | None) -> str:
    if direction is None:
        return "two contrasts"
    return f"{join_labels(direction.sources)} and one of {join_labels(direction.targets)}"


def _supports_unpaired_sampling(subjects: Sequence[CachedSubject], direction: Direction | None) -> bool:
    """Return whether one patient has a source contrast, and another patient has a different target contrast."""
    entries = list(zip(assign_patient_indices(subjects), subjects, strict=True))
    patients = {
        contrast: {patient for patient, entry in entries if contrast in entry.fingerprints} for contrast in Contrast
    }
    return any(
        source != target and patients[source] and patients[target] and len(patients[source] | patients[target]) > 1
        for source in (direction.sources if direction else Contrast)
        for target in (direction.targets if direction else Contrast)
    )


def _describe_duplicates(subjects: Sequence[CachedSubject]) -> list[str]:
    """Return one note that lists the duplicates in `subjects`, or an empty list if there are none."""
    items = [f"{duplicate} is a copy of {original}" for duplicate, original in find_duplicates(subjects).items()]
    if (omitted_count := len(items) - _MAX_LISTED_DUPLICATE_COUNT) > 0:
        items[_MAX_LISTED_DUPLICATE_COUNT:] = [f"{omitted_count} more subjects are copies"]
    return [f"Counted as one patient: {'; '.join(items)}"] if items else []
