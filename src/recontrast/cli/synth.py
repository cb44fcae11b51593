"""`recontrast synth` and `recontrast demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import recontrast
from recontrast.cli.options import (
    AllowOption,
    BestOption,
    CacheOption,
    JsonOption,
    ModelOption,
    OutputOption,
    OverwriteOption,
    ParticipantLabelOption,
    UncertaintyOption,
    WatermarkKeyOption,
    exit_on_error,
    get_arguments,
    make_flag,
    make_option,
    print_results_and_exit,
)
from recontrast.contrast import Contrast
from recontrast.errors import UsageError

if TYPE_CHECKING:
    from recontrast.datasets.runner import SubjectResult

_SUBJECT_OPTIONS = (*Contrast, "mask", "id")
_COHORT_OPTIONS = ("participant_labels", "shard", "scheduler")


def synth(
    context: typer.Context,
    output: OutputOption,
    cohort: Annotated[Path | None, typer.Argument(help="A directory of subjects or a table, instead of scans.")] = None,
    t1: Annotated[Path | None, make_option("FILE", "The T1 scan: a file, or a DICOM series directory.")] = None,
    t1c: Annotated[Path | None, make_option("FILE", "The contrast-enhanced T1 scan.")] = None,
    t2: Annotated[Path | None, make_option("FILE", "The T2 scan.")] = None,
    flair: Annotated[Path | None, make_option("FILE", "The FLAIR scan.")] = None,
    to: Annotated[
        list[str] | None, make_option("CONTRASTS", "The targets, such as t2,flair. Default: all missing.")
    ] = None,
    mask: Annotated[Path | None, make_option("FILE", "A brain mask, instead of automatic skull stripping.")] = None,
    id: Annotated[
        str | None, make_option("ID", "The subject's id. Default: from the first file's name.", "--id")
    ] = None,
    model: ModelOption = None,
    reference: Annotated[
        str | None, make_option("CONTRAST", "The input that defines the output grid. Default: the highest resolution.")
    ] = None,
    format: Annotated[str | None, make_option("NAME", "nifti (the default) or dicom.")] = None,
    report: Annotated[bool, make_flag("--report", "Also write an HTML report with slices.")] = False,
    uncertainty: UncertaintyOption = False,
    best: BestOption = False,
    no_mark: Annotated[bool, make_flag("--no-mark", "Omit the watermark. Header labels are still written.")] = False,
    key: WatermarkKeyOption = None,
    participant_labels: ParticipantLabelOption = None,
    shard: Annotated[
        str | None, make_option("I/N", "Process the I-th of N shards of the cohort, counted from 1.")
    ] = None,
    scheduler: Annotated[
        str | None, make_option("ADDRESS", "Process the cohort on this Dask scheduler's workers.")
    ] = None,
    cache: CacheOption = None,
    memory_gb: Annotated[
        float | None,
        make_option("GB", "The inference memory limit. Default: half of the available memory.", "--memory"),
    ] = None,
    allow: AllowOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Synthesise the missing contrasts of one subject or of a cohort."""
    arguments = get_arguments(context, "no_mark", "as_json")
    arguments.update(to=",".join(to or ()), mark=not no_mark)
    with exit_on_error():
        if invalid := [name for name in (_SUBJECT_OPTIONS if cohort else _COHORT_OPTIONS) if name in arguments]:
            flag = invalid[0].replace("participant_labels", "participant-label")
            raise UsageError(f"--{flag} {'cannot be combined with' if cohort else 'requires'} a cohort argument")
        results = recontrast.synthesize_cohort(**arguments) if cohort else [_run_single_subject(arguments)]
    print_results_and_exit(results, output if cohort else None, as_json=as_json)


def _run_single_subject(arguments: dict[str, Any]) -> "SubjectResult":
    """Synthesise one subject from the command's `arguments`, and print its error or notes."""
    from recontrast.inference.subject import synthesize_to_directory

    result = synthesize_to_directory(**arguments)
    for message in [f"Error: {result.error}"] if result.error else [f"Note: {note}" for note in result.notes]:
        typer.echo(message, err=True)
    return result


def demo(output: OutputOption = Path("demo"), overwrite: OverwriteOption = False) -> None:
    """Synthesise T1c, T2 and FLAIR from a template T1, and plot them."""
    from recontrast.inference.demo import run_demo

    with exit_on_error():
        for path in run_demo(output, overwrite=overwrite):
            typer.echo(path)
