"""Benchmark large cohorts and DICOM directory scans."""

import io
from collections.abc import Iterator

from synthesis import build_synth_command
from timing import RECONTRAST_COMMAND, BenchmarkConfig, measure_commands, print_table, run_command, time_calls

_SLICES_PER_SERIES = 125


def benchmark_cohort_size(config: BenchmarkConfig) -> None:
    """Compare cohort synthesis with a single call, with one T1 per subject in both."""
    [single] = measure_commands([build_synth_command(config, config.get_scan_path("t1"))], config.repeats)

    def generate_rows() -> Iterator[list[object]]:
        for count in (10, config.subjects):
            command = [
                *RECONTRAST_COMMAND,
                "synth",
                config.link_cohort("val", count, "*_t1.nii.gz"),
                "-o",
                config.scratch / f"{count}",
            ]
            first_run = run_command(command)
            rerun = run_command(command)
            yield [count, first_run, f"{first_run.seconds / count / single.seconds:.0%}", rerun.seconds]

    print_table(["Subjects", "`synth COHORT`", "Per subject, relative to a single call", "A rerun"], generate_rows())
    statements = ["recontrast.synthesize_cohort(args[0], args[1])", "recontrast.export(args[1], args[2])"]
    seconds = time_calls(
        "", statements, config.scratch / "val10", config.scratch / "api", config.scratch / "api-export"
    )
    exported = run_command([*RECONTRAST_COMMAND, "export", config.scratch / "10", "-o", config.scratch / "export"])
    print_table(
        ["Subjects", "`synthesize_cohort()`", "`export`", "`export()`"], [[10, seconds[0], exported, seconds[1]]]
    )


def benchmark_dicom_headers(config: BenchmarkConfig) -> None:
    """Time `scan` on DICOM files whose pixel data is sparse, to save disk space."""

    def generate_rows() -> Iterator[list[object]]:
        for count in (5_000, 50_000):
            for patient in range(count // _SLICES_PER_SERIES):
                (directory := config.scratch / str(count) / str(patient)).mkdir(parents=True)
                header = _build_dicom_header(patient)
                for index in range(_SLICES_PER_SERIES):
                    with (directory / f"{index}.dcm").open("wb") as stream:
                        stream.write(
                            header.replace(b"777.5", b"%03d.5" % index).replace(b"9.888", b"9.%d" % (100 + index))
                        )
                        stream.truncate(len(header) + 2 * 256**2)
            yield [
                f"{count:,}",
                run_command(
                    [*RECONTRAST_COMMAND, "scan", config.scratch / str(count), "-o", config.scratch / f"{count}.csv"]
                ),
            ]

    print_table(["DICOM files", "`scan`"], generate_rows())


def _build_dicom_header(patient: int) -> bytes:
    """Return the bytes of pydicom's example MR slice up to its pixel data, with identifiers for `patient`."""
    from pydicom import examples

    image = examples.mr
    stream = io.BytesIO()
    image.PatientID = f"P{patient}"
    image.SeriesDescription = "t2_tse_tra"
    image.StudyInstanceUID = f"1.2.3.{patient}"
    image.SeriesInstanceUID = f"1.2.4.{patient}"
    image.SOPInstanceUID = f"1.2.5.{patient}.9.888"
    image.ImagePositionPatient = [0, 0, 777.5]
    image.Rows = image.Columns = 256
    image.PixelData = bytes(2 * 256**2)
    image.pop("DataSetTrailingPadding", None)
    image.save_as(stream)
    return stream.getvalue()[: -len(image.PixelData)]
