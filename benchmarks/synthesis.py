"""Benchmark single-subject synthesis."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from timing import RECONTRAST_COMMAND, BenchmarkConfig, measure_commands, print_table, run_command, time_calls

_LOAD_SETUP = "model, scan = recontrast.Model(), recontrast.load(args[0])"
_FLOP_RATE_SCRIPT = """
import sys, timeit
from recontrast.cli.process import configure_process
configure_process("")
import onnx.parser, recontrast, torch
from recontrast.preprocessing.network_input import build_network_input
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.runtime import open_session
from recontrast.training import load_generator
from torch.utils.flop_counter import FlopCounterMode
model = recontrast.Model()
generator = load_generator().to("meta")
matrix = torch.rand(4096, 4096)
network_input = build_network_input(preprocess_subject({recontrast.Contrast.T1: sys.argv[1]}), model.card.stride)
with FlopCounterMode(display=False) as counter:
    generator(*(torch.empty(1, *shape, device="meta") for shape in (network_input.images.shape, [4], [4, 16], [3])))
def measure_rate(flop_count, function):
    return flop_count / 1e9 / min(timeit.repeat(function, number=1, repeat=int(sys.argv[2])))
print(counter.get_total_flops() / 1e9, measure_rate(counter.get_total_flops(), lambda: model.predict(network_input)))
session = open_session(onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 18]> g (float[4096, 4096] a) => (float[4096, 4096] b) {b = MatMul(a, a)}'
).SerializeToString())
products = (lambda: matrix @ matrix, lambda: session.run(None, {"a": matrix.numpy()}))
print(*(measure_rate(2 * 4096**3, function) for function in products))
"""


def build_synth_command(config: BenchmarkConfig, scan: Path, *options: object) -> list[object]:
    return [*RECONTRAST_COMMAND, "synth", "--t1", scan, "--id", "x", "-o", config.scratch, "--overwrite", *options]


def compare_with_monai(config: BenchmarkConfig) -> None:
    t1 = config.get_scan_path("t1")
    commands = {
        "MONAI script": [config.peer_python, Path(__file__).with_name("monai_unet.py"), t1, config.scratch],
        "`synth`": build_synth_command(config, t1),
    } | {f"`synth {option}`": build_synth_command(config, t1, option) for option in ("--no-mark", "--uncertainty")}
    measure_commands(list(commands.values())[:2], 1)  # fills the file cache
    measurements = measure_commands(list(commands.values()), config.repeats)
    rows = [
        (name, measurement, f"{measurements[0].seconds / measurement.seconds:.1f}")
        for name, measurement in zip(commands, measurements, strict=True)
    ]
    print_table(["One T1 to three files", "Whole process", "Speedup"], rows)
    startup_commands = {
        "`recontrast --help`": [*RECONTRAST_COMMAND, "--help"],
        "`import numpy`": [sys.executable, "-c", "import numpy"],
    }
    print_table(
        ["Start", "Whole process"],
        zip(startup_commands, measure_commands(list(startup_commands.values()), 2 * config.repeats), strict=True),
    )


def benchmark_network(config: BenchmarkConfig) -> None:
    """Compare the FLOP rate of one forward pass with float32 matrix products in torch and ONNX Runtime."""
    output = subprocess.check_output(
        [sys.executable, "-c", _FLOP_RATE_SCRIPT, config.get_scan_path("t1"), str(config.repeats)]
    )
    gigaflops, network_rate, *product_rates = map(float, output.split())
    row = [
        f"{gigaflops:.0f} GFLOP",
        f"{network_rate:.0f} GFLOP/s",
        f"{max(product_rates):.0f} GFLOP/s",
        f"{network_rate / max(product_rates):.0%}",
    ]
    print_table(["One pass", "Rate", "Best matrix product rate", "Fraction"], [row])


def benchmark_voxel_size(config: BenchmarkConfig) -> None:
    def generate_rows() -> Iterator[list[object]]:
        for spacing in (2, 1, 0.5):
            scan = config.write_resampled_scan("t1", spacing)
            prediction = config.scratch / "sub-x_desc-synth_T2w.nii.gz"
            commands = [
                build_synth_command(config, scan),
                [*RECONTRAST_COMMAND, "score", scan, prediction],
                [*RECONTRAST_COMMAND, "verify", prediction],
            ]
            measurements = measure_commands(commands, 1)
            setup = f"{_LOAD_SETUP}; prediction = recontrast.load(args[1])"
            functions = ["recontrast.synthesize(t1=scan, model=model)", "recontrast.score(scan, prediction)"]
            seconds = time_calls(setup, [*functions, "recontrast.verify(prediction)"], scan, prediction)
            yield [f"{spacing} mm", *(cell for pair in zip(measurements, seconds, strict=True) for cell in pair)]

    print_table(
        ["Voxels", "`synth`", "`synthesize()`", "`score`", "`score()`", "`verify`", "`verify()`"], generate_rows()
    )


def benchmark_raw_exam(config: BenchmarkConfig) -> None:
    if not config.raw:
        return
    t1, t2, flair = (next(config.raw.glob(f"*_{name}.nii.gz")) for name in ("T1w", "T2w", "FLAIR"))
    [brats_run] = measure_commands([build_synth_command(config, config.get_scan_path("t1"))], config.repeats)
    measurements = {
        "A raw T1": run_command(build_synth_command(config, t1)),
        "Raw T1, T2 and FLAIR": run_command(build_synth_command(config, t1, "--t2", t2, "--flair", flair)),
    }
    rows = [
        (name, measurement, f"{measurement.seconds / brats_run.seconds:.1f}")
        for name, measurement in measurements.items()
    ]
    print_table(["With skull", "`synth`", "BraTS calls"], rows)
