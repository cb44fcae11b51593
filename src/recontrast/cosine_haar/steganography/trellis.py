"""Embed digits at minimum cost with a ternary syndrome-trellis code.

The samples are split into equal segments with independent syndromes. Sample i of a segment adds its value times a keyed
column of `CONSTRAINT_HEIGHT` digits to the syndrome, modulo 3, starting at row ⌊i · row_count / length⌋.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recontrast.utils.hashing import generate_keyed_integers

CONSTRAINT_HEIGHT = 5

_STATE_COUNT = 3**CONSTRAINT_HEIGHT
_MAX_SEGMENT_DIGITS = 256
_MAX_SAMPLES_PER_DIGIT = 12  # larger values barely reduce the number of changes
_CHUNK_SAMPLES = 2**18  # each sample needs 243 bytes for backtracking
_INFEASIBLE_COST = 10_000

Digits = NDArray[np.int8]


class TrellisCode(NamedTuple):
    """The dimensions and keyed parity-check columns of a code."""

    segment_count: int
    row_count: int
    columns: Digits

    @classmethod
    def plan(cls, digit_count: int, sample_count: int, key: bytes) -> "TrellisCode":
        segment_count = -(-digit_count // _MAX_SEGMENT_DIGITS)
        row_count = -(-digit_count // segment_count)
        length = min(sample_count // segment_count, _MAX_SAMPLES_PER_DIGIT * row_count)
        numbers = generate_keyed_integers(key, "message 1 columns", CONSTRAINT_HEIGHT * length).reshape(
            length, CONSTRAINT_HEIGHT
        )
        columns = numbers % 3
        columns[:, [0, -1]] = numbers[:, [0, -1]] % 2 + 1
        return cls(segment_count, row_count, columns.astype(np.int8))

    @staticmethod
    def compute_capacity(sample_count: int) -> int:
        """Return the largest digit count such that it and all smaller counts fit in `sample_count` samples."""
        return (
            sample_count
            if sample_count <= _MAX_SEGMENT_DIGITS
            else sample_count - -(-sample_count // _MAX_SEGMENT_DIGITS)
        )

    @property
    def sample_count(self) -> int:
        return self.segment_count * len(self.columns)

    def compute_syndrome(self, values: NDArray[np.integer]) -> Digits:
        """Return the syndrome of `values`, including the digits that pad the last segment."""
        matrix = np.zeros((len(self.columns), self.row_count + CONSTRAINT_HEIGHT), np.float32)
        np.put_along_axis(matrix, self._get_start_rows()[:, None] + np.arange(CONSTRAINT_HEIGHT), self.columns, axis=1)
        residues = (values % 3).astype(np.float32).reshape(self.segment_count, -1)
        return (residues @ matrix[:, : self.row_count] % 3).astype(np.int8).ravel()

    def find_changes(
        self, values: NDArray[np.integer], digits: Digits, up_costs: NDArray[np.int16], down_costs: NDArray[np.int16]
    ) -> Digits:
        """Return the minimum-cost increments (0, 1 or 2, modulo 3) to `values` that give the syndrome `digits`.

        An increment of 1 costs `up_costs` and one of 2 costs `down_costs`. Costs must not exceed 500.
        """
        target_syndrome = np.zeros(self.segment_count * self.row_count, np.int8)
        target_syndrome[: len(digits)] = (digits - self.compute_syndrome(values)[: len(digits)]) % 3
        tables: list[NDArray[Any]] = [
            array.reshape(self.segment_count, -1) for array in (target_syndrome, up_costs, down_costs)
        ]
        batch_size = max(_CHUNK_SAMPLES // len(self.columns), 1)
        batches = (
            [np.ascontiguousarray(table[start : start + batch_size].T) for table in tables]
            for start in range(0, self.segment_count, batch_size)
        )
        return np.concatenate([self._run_viterbi(*batch).T for batch in batches]).ravel()

    def _get_start_rows(self) -> NDArray[np.int64]:
        return np.arange(len(self.columns)) * self.row_count // len(self.columns)

    def _run_viterbi(
        self, target_syndrome: Digits, up_costs: NDArray[np.int16], down_costs: NDArray[np.int16]
    ) -> Digits:
        """Solve all segments, along the last axis, at once. A state encodes the next five row sums in base 3."""
        start_rows = self._get_start_rows()
        batch_size = target_syndrome.shape[1]
        last_of_row = np.diff(start_rows, append=self.row_count) > 0
        powers = 3 ** np.arange(CONSTRAINT_HEIGHT)
        digits = (np.arange(_STATE_COUNT)[:, None] // powers % 3).astype(np.int8)
        # For each sample and each change, the predecessor of each state.
        predecessors = np.stack([(digits - change * self.columns[:, None]) % 3 @ powers for change in range(3)], axis=1)
        cost = np.full((_STATE_COUNT, batch_size), _INFEASIBLE_COST, np.int16)
        cost[0] = 0
        decisions = np.empty((len(start_rows), _STATE_COUNT, batch_size), np.int8)
        for index, sources in enumerate(predecessors):
            cost_up = cost[sources[1]] + up_costs[index]
            cost_down = cost[sources[2]] + down_costs[index]
            np.left_shift(
                (np.minimum(cost_up, cost_down) < cost).view(np.int8),
                (cost_down < cost_up).view(np.int8),
                out=decisions[index],
            )
            np.minimum(cost, np.minimum(cost_up, cost_down, out=cost_up), out=cost)
            if last_of_row[index]:
                survivor_costs = sum(
                    cost[digit::3] * (target_syndrome[start_rows[index]] == digit) for digit in range(3)
                )
                cost[: _STATE_COUNT // 3] = survivor_costs - np.min(survivor_costs, axis=0)
                cost[_STATE_COUNT // 3 :] = _INFEASIBLE_COST
        state = cost.argmin(axis=0)
        segment_indices = np.arange(batch_size)
        changes = np.empty((len(start_rows), batch_size), np.int8)
        for index in reversed(range(len(start_rows))):
            if last_of_row[index]:
                state = 3 * state + target_syndrome[start_rows[index]]
            changes[index] = decisions[index][state, segment_indices]
            state = predecessors[index][changes[index], state]
        return changes
