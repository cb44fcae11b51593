"""Benchmark utilities. Every job runs in a subprocess, so that its peak memory excludes this process."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

RECONTRAST_COMMAND = [sys.executable, "-m", "recontrast"]

_RESAMPLE_SCRIPT = """
import sys, nibabel as nib, nibabel.processing
nib.save(nibabel.processing.resample_to_output(nib.load(sys.argv[1]), eval(sys.argv[3]), order=0), sys.argv[2])
"""


@dataclass(frozen=True)
class BenchmarkConfig:
    """The command-line arguments, and a scratch directory for outputs."""

    corpus: Path
    raw: Path | None
    baseline_script: Path | None
    cache: Path | None
    peer_python: Path
    subjects: int
    repeats: int
    scratch: Path

    def get_scan_path(self, kind: str) -> Path:
        """Return the path of the first validation subject's scan whose suffix is `kind`."""
        return next(min((self.corpus / "val").iterdir()).glob(f"*_{kind}.nii.gz"))

    def write_resampled_scan(self, kind: str, spacing: object) -> Path:
        path = self.scratch / f"at{spacing}_{kind}.nii.gz"
        if not path.exists():
            run_command([sys.executable, "-c", _RESAMPLE_SCRIPT, self.get_scan_path(kind), path, spacing])
        return path

    def link_cohort(self, split: str, subject_count: int, pattern: str = "*") -> Path:
        """Create a cohort of `subject_count` subjects from symlinks to the files in `split` matching `pattern`."""
        cohort_directory = self.scratch / f"{split}{subject_count}"
        for index, subject in zip(range(subject_count), itertools.cycle(sorted((self.corpus / split).iterdir()))):
            (subject_directory := cohort_directory / f"{cohort_directory.name}n{index}").mkdir(
                parents=True, exist_ok=True
            )
            for path in subject.glob(pattern):
                (subject_directory / path.name.replace(subject.name, subject_directory.name)).symlink_to(path.resolve())
        return cohort_directory


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_gb:.2f} GB"


def run_command(command: Sequence[object]) -> Measurement:
    start = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"command failed with wait status {status}: {' '.join(map(str, command))}")
    return Measurement(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


def measure_commands(commands: Sequence[Sequence[object]], repeats: int) -> list[Measurement]:
    """Return each command's median time and maximum peak memory. Runs are interleaved to cancel speed drift."""
    rounds = [[run_command(command) for command in commands] for _ in range(repeats)]
    return [
        Measurement(statistics.median(run.seconds for run in runs), max(run.peak_gb for run in runs))
        for runs in zip(*rounds, strict=True)
    ]


def time_calls(setup: str, statements: Sequence[str], *arguments: object, repeats: int = 1) -> list[float]:
    """Return the median seconds of each of `statements`, in a subprocess that defines `recontrast` and `args`."""
    program = f"""
import statistics, sys, timeit, recontrast
args = sys.argv[1:]
[getattr(recontrast, name) for name in dir(recontrast)]
{setup}
for statement in {list(statements)!r}:
    print(statistics.median(timeit.repeat(statement, number=1, repeat={repeats}, globals=globals())))
"""
    output = subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)], stderr=subprocess.DEVNULL)
    return [float(word) for word in output.split()]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` as a Markdown table. Floats are formatted as seconds."""
    cells = [[f"{cell:.2f} s" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    print(tabulate(cells, header, tablefmt="github", disable_numparse=True), end="\n\n", flush=True)
