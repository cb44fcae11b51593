"""Time every feature through the command line and the API, with peak memory, against baselines.

    python benchmarks/speed.py CORPUS [SECTION...]

CORPUS has `train` and `val` directories of BraTS subjects. Needs the `dev` extra, an idle machine, and Linux or macOS.
Prints Markdown.
"""

import argparse
import compileall
import tempfile
from importlib.resources import files
from pathlib import Path

import cohorts
import cosine_haar
import scores
import synthesis
import training
from timing import BenchmarkConfig

SECTIONS = {
    "synth": synthesis.compare_with_monai,
    "network": synthesis.benchmark_network,
    "sizes": synthesis.benchmark_voxel_size,
    "raw": synthesis.benchmark_raw_exam,
    "score": scores.compare_with_scikit_image,
    "validate": scores.benchmark_validation,
    "cohort": cohorts.benchmark_cohort_size,
    "scan": cohorts.benchmark_dicom_headers,
    "features": cosine_haar.benchmark_features,
    "messages": cosine_haar.benchmark_steganography,
    "race": training.compare_with_monai,
    "training-memory": training.benchmark_memory,
    "steps": training.benchmark_step,  # last, since it loads torch into this process
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("sections", nargs="*", help=f"some of: {', '.join(SECTIONS)}")
    parser.add_argument("--raw", type=Path, help="a BIDS anat directory with an unstripped T1w, T2w and FLAIR")
    parser.add_argument(
        "--yardstick",
        dest="baseline_script",
        type=Path,
        help="a script that scores TRUTH PREDICTION SEG with scikit-image",
    )
    parser.add_argument("--cache", type=Path, help="a training cache to reuse")
    parser.add_argument(
        "--peer-python", type=Path, default=".peers/bin/python", help="a Python with benchmarks/peers.txt installed"
    )
    parser.add_argument("--subjects", type=int, default=400, help="the size of the large cohort")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = vars(parser.parse_args())
    compileall.compile_dir(str(files("recontrast")), quiet=2)  # matches a wheel installation
    for name in arguments.pop("sections") or SECTIONS:
        with tempfile.TemporaryDirectory() as scratch:
            SECTIONS[name](BenchmarkConfig(**arguments, scratch=Path(scratch)))
