"""Which subject states of an output directory belong to the current cohort."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from recontrast.datasets.discovery import select_participants
from recontrast.datasets.manifest import read_manifest, subject_from_cells, subject_to_cells
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError
from recontrast.inference.run_state import SubjectState, lock_subject, read_subject_state, read_subject_states
from recontrast.io.location import Locator


def find_cohort_aliases(directory: Path, cohort: str, subjects: Sequence[Subject]) -> set[str]:
    """Return `cohort`, and the recorded cohorts in `directory` that have a scan of `subjects` at the same path.

    A directory and the table that `scan` wrote from it are thus the same cohort.
    """
    subjects_by_prefix = {subject.bids_prefix: subject for subject in subjects}
    aliases = {cohort}
    for state in read_subject_states(directory):
        subject = None if state.cohort in aliases else subjects_by_prefix.get(state.prefix)
        if subject and state.has_common_scan(subject_to_cells(subject, directory)):
            aliases.add(state.cohort)
    return aliases


def update_membership(
    directory: Path, cohort: str, aliases: Collection[str], subjects: Sequence[Subject], selected: Sequence[Subject]
) -> None:
    """Flag the states of `aliases` whose subjects are not in `subjects`, and create pending states for `selected`.

    `export` omits the former, and reports the latter until they are complete. No output is deleted.
    """
    prefixes = {subject.bids_prefix for subject in subjects}
    states = {state.prefix: state for state in read_subject_states(directory)}
    for prefix, state in states.items():
        if state.cohort in aliases and state.removed != (prefix not in prefixes):
            with lock_subject(directory, prefix):
                current = read_subject_state(directory, prefix) or state
                current.model_copy(update={"removed": prefix not in prefixes}).write(directory)
    for subject in selected:
        if subject.bids_prefix not in states and not read_subject_state(directory, subject.bids_prefix):
            with lock_subject(directory, subject.bids_prefix):
                if not read_subject_state(directory, subject.bids_prefix):  # another shard may have started it
                    SubjectState.from_subject(subject, cohort, directory).write(directory)


def load_current_subjects(
    directory: Path, states: Sequence[SubjectState], participant_labels: Collection[str]
) -> list[tuple[Subject, SubjectState]]:
    """Return the selected subjects of the current cohorts in the output `directory`, each with its state.

    A cohort table is read again, so that rows that were edited or deleted after `synth` take effect.
    """
    states_by_cohort = defaultdict(list)
    for state in states:
        if not state.removed:
            states_by_cohort[state.cohort].append(state)
    locator = Locator()
    pairs = {}
    for cohort, cohort_states in states_by_cohort.items():
        table_subjects = _read_current_table(directory, cohort, cohort_states)
        for state in cohort_states:
            if not table_subjects:
                subject = subject_from_cells(state.id, state.cells, directory, locator, "its files")
                pairs[state.prefix] = (subject, state)
            elif state.prefix in table_subjects:
                pairs[state.prefix] = (table_subjects[state.prefix], state)
    selected = select_participants([subject for subject, _ in pairs.values()], participant_labels)
    selected_ids = {subject.id for subject in selected}
    return [pair for _, pair in sorted(pairs.items()) if pair[0].id in selected_ids]


def _read_current_table(directory: Path, cohort: str, states: Sequence[SubjectState]) -> dict[str, Subject]:
    """Return the subjects of the table `cohort` by BIDS prefix; none if it is not a table of the scans of `states`."""
    path = (directory.resolve() / cohort).resolve()
    if not path.is_file():
        return {}
    try:
        subjects = {subject.bids_prefix: subject for subject in read_manifest(path)}
    except RecontrastError as error:
        raise RecontrastError(f"the cohort table is no longer valid: {error}") from error
    is_same_cohort = any(
        state.has_common_scan(subject_to_cells(subjects[state.prefix], directory))
        for state in states
        if state.prefix in subjects
    )
    return subjects if is_same_cohort else {}
