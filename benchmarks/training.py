"""Benchmark training against MONAI, the step time of each recipe, and memory use by cohort size."""

import itertools
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from timing import RECONTRAST_COMMAND, BenchmarkConfig, print_table, run_command

BRATS_2021_SUBJECTS = 1251
RECONTRAST_MINUTES = 3
BASELINE_MINUTES = 15


def compare_with_monai(config: BenchmarkConfig) -> None:
    cache = config.cache or config.scratch / "cache"
    output = config.scratch / "run"
    options = ["--val", config.corpus / "val", "--cache", cache, "--recipe", "supervised", "--from", "t1"]
    run_command(
        [
            *RECONTRAST_COMMAND,
            "train",
            config.corpus / "train",
            "-o",
            output,
            *options,
            "--minutes",
            RECONTRAST_MINUTES,
            "--keep=last",
        ]
    )
    card = json.loads(subprocess.check_output([*RECONTRAST_COMMAND, "card", output / "model.onnx", "--json"]))

    def format_row(name: str, steps: int, direction_scores: list[dict[str, float]]) -> list[object]:
        return [
            name,
            steps,
            *("{brain_psnr:.2f} / {brain_ssim:.3f}".format(**direction) for direction in direction_scores),
        ]

    def generate_rows() -> Iterator[list[object]]:
        yield format_row(f"`supervised`, {RECONTRAST_MINUTES} minutes", card["steps"], card["scores"])
        script = Path(__file__).with_name("monai_training.py")
        baseline = json.loads(
            subprocess.check_output([config.peer_python, script, config.corpus, cache, str(BASELINE_MINUTES)])
        )
        for mode, direction_scores in baseline["scores"].items():
            yield format_row(f"MONAI, {BASELINE_MINUTES} minutes, scored {mode}", baseline["steps"], direction_scores)

    print_table(
        ["From T1: PSNR / SSIM", "Steps", *(direction["target"] for direction in card["scores"])], generate_rows()
    )


def benchmark_memory(config: BenchmarkConfig) -> None:
    def generate_rows() -> Iterator[list[object]]:
        options = [
            "--val",
            config.link_cohort("val", 1),
            "--cache",
            config.cache or config.scratch / "cache",
            "--steps",
            20,
        ]
        for count in (95, BRATS_2021_SUBJECTS):
            output = config.scratch / f"run{count}"
            yield [
                count,
                run_command([*RECONTRAST_COMMAND, "train", config.link_cohort("train", count), "-o", output, *options]),
            ]

    print_table(["Subjects", "`train`, 20 steps"], generate_rows())


def benchmark_step(config: BenchmarkConfig) -> None:
    """Time interleaved steps of two recipes after warm-up, with equal patch size and batch size."""
    from recontrast.datasets.discovery import discover_subjects
    from recontrast.training.data.cache import build_cache
    from recontrast.training.data.split import split_cohort
    from recontrast.training.distributed import make_fabric
    from recontrast.training.methods.base import MethodConfig
    from recontrast.training.methods.cyclegan import DualCycleGanMethod
    from recontrast.training.methods.supervised import SupervisedMethod
    from recontrast.training.networks.vgg import load_vgg
    from recontrast.training.recipe import load_recipe

    subjects = build_cache(discover_subjects(config.corpus / "train"), config.cache or config.scratch, (), lambda: None)
    fabric = make_fabric()
    methods = {}
    for name, method_class in (("supervised", SupervisedMethod), ("dual-cyclegan", DualCycleGanMethod)):
        recipe = load_recipe(name)
        methods[name] = method_class(
            MethodConfig(fabric, recipe, split_cohort(subjects, None, recipe), 0, vgg=load_vgg())
        )
    times: dict[str, list[float]] = {name: [] for name in methods}
    for step_index, (name, method) in itertools.product(range(3 * config.repeats), methods.items()):
        start = time.perf_counter()
        method.step(method.steps[step_index, 0.99].to(fabric.device), 0.1)
        times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(durations) for name, durations in times.items()}
    rows = [(f"`{name}`", seconds, f"{seconds / medians['supervised']:.1f}") for name, seconds in medians.items()]
    print_table(["Recipe", "A step", "Supervised steps"], rows)
