"""Measure watermark robustness, its effect on scores, and false positives on acquired scans.

    python benchmarks/mark.py CORPUS

Prints Markdown.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import ndimage
from timing import print_table

import recontrast
from recontrast.datasets.subject import Subject
from recontrast.provenance.watermark.codec import WatermarkEncoder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from treatments import WATERMARK_PERTURBATIONS, make_rigid_resampler

_SEVERE_PERTURBATIONS = {
    "a rotation of 18°": make_rigid_resampler(18),
    "a rotation of 30°": make_rigid_resampler(30),
    "a zoom of 5%": lambda data: ndimage.affine_transform(data, [1 / 1.05] * 3, order=1),
    "keeping 5 slices": lambda data: data[:, :, 75:80],
}


def measure_robustness(subjects: list[Subject]) -> None:
    """Score every output with and without the watermark, and perturb one output per subject, in round-robin order."""
    model = recontrast.Model()
    decoded_counts = Counter()
    score_reductions = []
    for index, subject in enumerate(subjects):
        unmarked = recontrast.synthesize(t1=subject.scans["t1"], model=model, mark=False)
        watermarked = {contrast: WatermarkEncoder(contrast, model.id)(unmarked[contrast]) for contrast in unmarked}
        for contrast in unmarked:
            reference = recontrast.load(subject.scans[contrast])
            before, after = (
                recontrast.score(reference, result[contrast])["brain"] for result in (unmarked, watermarked)
            )
            score_reductions.append([before[metric] - after[metric] for metric in ("psnr", "ssim")])
        volume = list(watermarked.values())[index % len(watermarked)]
        for name, perturbation in (WATERMARK_PERTURBATIONS | _SEVERE_PERTURBATIONS).items():
            decoded_counts[name] += (
                recontrast.verify(recontrast.Volume(perturbation(volume.data), np.eye(4))).model == model.id
            )
    print_table(["After", f"Decoded, of {len(subjects)}"], decoded_counts.items())
    print("Maximum reduction of brain scores: PSNR {:.3f} dB, SSIM {:.4f}".format(*np.max(score_reductions, axis=0)))


def measure_false_positives(subjects: list[Subject]) -> None:
    results = [recontrast.verify(scan) for subject in subjects for scan in subject.scans.values()]
    detection_count = sum(result.synthetic for result in results)
    max_z = max(result.z for result in results)
    print(f"Detected in {detection_count} of {len(results)} acquired scans; the highest z is {max_z}")


if __name__ == "__main__":
    measure_false_positives(recontrast.scan(sys.argv[1]))
    measure_robustness(recontrast.scan(Path(sys.argv[1], "val")))
