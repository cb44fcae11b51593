"""Fit the baseline's look-up tables: the mean target intensity per source intensity bin.

python tools/fit_lookup.py corpus/train > src/recontrast/data/lookup.json
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

from recontrast import Contrast, load
from recontrast.datasets.discovery import discover_subjects
from recontrast.evaluation.baselines import BIN_COUNT, compute_bin_indices

if __name__ == "__main__":
    totals = np.zeros((len(Contrast), len(Contrast), BIN_COUNT))
    counts = np.zeros((len(Contrast), BIN_COUNT))
    for subject in discover_subjects(Path(sys.argv[1])):
        scans = {contrast: load(subject.scans[contrast]).data.T for contrast in Contrast}
        scans = {contrast: data / data[data > 0].mean() for contrast, data in scans.items()}
        for source in Contrast:
            brain = scans[source] > 0
            index = compute_bin_indices(scans[source][brain], source)
            counts[source.channel] += np.bincount(index, minlength=BIN_COUNT)
            totals[source.channel] += [np.bincount(index, data[brain], BIN_COUNT) for data in scans.values()]
    means = (totals / np.maximum(counts, 1)[:, None]).round(4)
    tables = {source: {} for source in Contrast}
    for source, target in itertools.permutations(Contrast, 2):
        tables[source][target] = means[source.channel, target.channel].tolist()
    print(json.dumps(tables, separators=(",", ":")))
