"""Score the bundled skull stripper on the heads that were held out of its training, and print Markdown.

    python tools/scan_networks/evaluate.py HEADS_TSV HEAD_DIRECTORY MASK_DIRECTORY

The arguments are as for `prepare.py`. Masks are compared on the T1's 1 mm grid, where both scans have data.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from prepare import find_transform, is_held_out, load_head, read_rows
from tabulate import tabulate

from recontrast import RecontrastError, Volume, load
from recontrast.metrics.segmentation import compute_dice
from recontrast.transforms.coarse_grid import resample_to_coarse_grid
from recontrast.transforms.resample import resample_volume
from recontrast.transforms.skull_stripping import build_brain_mask, predict_brain_logits


def strip_skull(head: Volume) -> Volume:
    coarse = resample_to_coarse_grid(head)
    return build_brain_mask(coarse.with_data(predict_brain_logits(coarse)))


def resample_binary(mask: Volume, grid: Volume) -> np.ndarray:
    return resample_volume(mask.to_canonical(), grid.shape, grid.affine) > 0.5


def main(table: Path, head_directory: Path, mask_directory: Path) -> None:
    rows = [row for row in read_rows(table) if is_held_out(row["person"]) and row["contrast"] != "other"]
    scores = defaultdict(list)
    t1_results = {}
    for row in sorted(rows, key=lambda row: row["contrast"] != "t1"):
        head = load_head(head_directory, row["name"])
        try:
            mask = strip_skull(head)
        except RecontrastError as error:
            print(f"Rejected: {error}", file=sys.stderr)
            continue
        if row["contrast"] == "t1":
            reference = load(mask_directory / f"{row['name']}.nii.gz")
            t1_mask = resample_binary(mask, reference)
            t1_results[row["person"]] = head, reference, t1_mask
            scores["T1 against deepbet"].append(compute_dice(t1_mask, reference.data > 0))
        elif row["person"] in t1_results:
            t1, reference, t1_mask = t1_results[row["person"]]
            transform = find_transform(head, t1, reference)
            covered = resample_binary(head.with_data(np.ones(head.shape)).apply_transform(transform), reference)
            other_mask = resample_binary(mask.apply_transform(transform), reference)
            scores[f"{row['contrast']} against T1"].append(compute_dice(other_mask, t1_mask & covered))
    results = [(name, len(values), np.mean(values), min(values)) for name, values in scores.items()]
    print(tabulate(results, ["Masks", "Scans", "Mean Dice", "Lowest"], "github", floatfmt=".3f"))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
