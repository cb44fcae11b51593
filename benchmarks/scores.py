"""Benchmark scoring and validation."""

import subprocess
import sys

from timing import RECONTRAST_COMMAND, BenchmarkConfig, measure_commands, print_table, run_command, time_calls

_LOAD_PAIR_SETUP = """
from skimage.metrics import structural_similarity
a, b = (scan.data / scan.data.max() for scan in map(recontrast.load, args))
"""
# Sums the time spent in inference and scoring, with one thread so that no other work overlaps them.
_COMPONENT_TIME_SCRIPT = """
import functools, sys, time
from recontrast.cli.process import configure_process
configure_process("validate")
import recontrast
from recontrast.evaluation import held_out, validate
durations = []
validate.map_subjects = functools.partial(validate.map_subjects, thread_count=1)
def add_timer(function):
    def call_timed(*arguments, **keywords):
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        durations.append(time.perf_counter() - start)
        return result
    return call_timed
held_out.score = add_timer(held_out.score)
recontrast.Model.predict = add_timer(recontrast.Model.predict)
recontrast.validate(*sys.argv[1:])
print(sum(durations))
"""


def compare_with_scikit_image(config: BenchmarkConfig) -> None:
    reference, prediction, seg = (config.get_scan_path(kind) for kind in ("t1", "t1ce", "seg"))
    baseline_statement = (
        "structural_similarity(a, b, data_range=1, gaussian_weights=True, sigma=1.5, use_sample_covariance=False)"
    )
    recontrast_seconds, baseline_seconds = time_calls(
        _LOAD_PAIR_SETUP, ["recontrast.ssim(a, b)", baseline_statement], reference, prediction, repeats=config.repeats
    )
    rows: list[tuple[object, ...]] = [
        ("`ssim()`", recontrast_seconds, baseline_seconds, f"{baseline_seconds / recontrast_seconds:.1f}")
    ]
    if config.baseline_script:
        commands = [
            [*RECONTRAST_COMMAND, "score", reference, prediction, "--seg", seg],
            [sys.executable, config.baseline_script, reference, prediction, seg],
        ]
        measurements = measure_commands(commands, config.repeats)
        rows.append(("`score`", *measurements, f"{measurements[1].seconds / measurements[0].seconds:.1f}"))
    print_table(["One BraTS pair", "recontrast", "scikit-image", "Speedup"], rows)


def benchmark_validation(config: BenchmarkConfig) -> None:
    subset_run = run_command(
        [*RECONTRAST_COMMAND, "validate", config.link_cohort("val", 3), "-o", config.scratch / "subset"]
    )
    full_run = run_command([*RECONTRAST_COMMAND, "validate", config.corpus / "val", "-o", config.scratch / "full"])
    component_seconds = float(
        subprocess.check_output(
            [sys.executable, "-c", _COMPONENT_TIME_SCRIPT, config.corpus / "val", config.scratch / "components"]
        )
    )
    rows = [
        ("3 subjects", subset_run, "", ""),
        ("All of `val`", full_run, component_seconds, f"{full_run.seconds / component_seconds:.2f}"),
    ]
    print_table(["With the report", "`validate`", "Inference and scoring only", "Ratio"], rows)
    compare_run = run_command([*RECONTRAST_COMMAND, "compare", config.scratch / "full"])
    [call_seconds] = time_calls("", ["recontrast.compare(args[0])"], config.scratch / "full")
    print_table(["Against the baselines", "`compare`", "`compare()`"], [("All of `val`", compare_run, call_seconds)])
