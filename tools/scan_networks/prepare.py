"""Resample the heads and the corpus to the networks' 2 mm grid, and store one small archive for each scan.

    python tools/scan_networks/prepare.py HEADS_TSV HEAD_DIRECTORY MASK_DIRECTORY CORPUS_DIRECTORY OUTPUT_DIRECTORY

HEADS_TSV has the columns name, person and contrast. MASK_DIRECTORY is the output of `label_heads.py`. Each person's
T1 mask is transferred to their other scans, by rigid registration unless they share a grid.
"""

import csv
import hashlib
import sys
from pathlib import Path

import numpy as np
from dataset import MASK_LEVELS

from recontrast import Volume, load, scan
from recontrast.preprocessing.exam import resample_mask
from recontrast.transforms.coarse_grid import resample_to_coarse_grid
from recontrast.transforms.intensity import extract_brain
from recontrast.transforms.registration import register_rigid
from recontrast.transforms.resample import resample_volume
from recontrast.volume import compute_bounding_box

LEVELS_PER_PERCENTILE_99 = 56
HELD_OUT_FRACTION = 0.15
HELD_OUT_PEOPLE = ("ljubljana-12", "ljubljana-19", "ds000247-0002")  # small collections need a fixed member


def is_held_out(person: str) -> bool:
    return person in HELD_OUT_PEOPLE or hashlib.sha256(person.encode()).digest()[0] < 256 * HELD_OUT_FRACTION


def save_archive(path: Path, volume: Volume, mask: Volume | None, **fields: object) -> None:
    """Store `volume` as uint8 on the coarse grid, with the fraction of each voxel that is inside `mask`."""
    coarse = resample_to_coarse_grid(volume)
    scale = LEVELS_PER_PERCENTILE_99 / np.percentile(coarse.data[coarse.data > coarse.data.mean()], 99)
    coarse = coarse.with_data(np.clip(np.rint(coarse.data * scale), 0, 255))
    coarse = coarse.crop(compute_bounding_box(coarse.data > 0))
    if mask is not None:
        fraction = resample_volume(mask.to_canonical(), coarse.shape, coarse.affine).clip(0, 1)
        fields["mask"] = np.rint(MASK_LEVELS * fraction).astype(np.uint8)
    np.savez_compressed(path, image=coarse.data.astype(np.uint8), **fields)


def find_transform(head: Volume, t1: Volume, t1_mask: Volume) -> np.ndarray:
    """Return the rigid transform that puts `head` on `t1`, another scan of the same person."""
    if head.has_same_grid(t1):
        return np.eye(4)
    t1 = t1.to_canonical()
    return register_rigid(extract_brain(head.to_canonical()), extract_brain(t1, resample_mask(t1_mask, t1)), "far")


def read_rows(table: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(table.read_text(encoding="utf-8").splitlines(), delimiter="\t"))


def load_head(head_directory: Path, name: str) -> Volume:
    return load(min(head_directory.glob(f"{name}.*"), key=lambda path: len(path.name)))


def main(table: Path, head_directory: Path, mask_directory: Path, corpus: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    rows = read_rows(table)
    t1_names = {row["person"]: row["name"] for row in rows if row["contrast"] == "t1"}
    for row in rows:
        head = load_head(head_directory, row["name"])
        mask = None  # a person without a T1 serves the classifier only
        if t1_name := (row["name"] if row["contrast"] == "t1" else t1_names.get(row["person"])):
            mask = load(mask_directory / f"{t1_name}.nii.gz")
            mask = mask.apply_transform(np.linalg.inv(find_transform(head, load_head(head_directory, t1_name), mask)))
        fields = {"contrast": row["contrast"], "subject": row["person"], "is_held_out": is_held_out(row["person"])}
        save_archive(output_directory / f"{row['name']}.npz", head, mask, has_skull=True, **fields)
    for split in ("train", "val", "val2", "external"):
        for subject in scan(corpus / split):
            for contrast, path in subject.scans.items():
                fields = {"contrast": contrast.value, "subject": subject.id, "is_held_out": split != "train"}
                output_path = output_directory / f"{subject.id}_{contrast}.npz"
                save_archive(output_path, load(path), None, has_skull=False, **fields)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
