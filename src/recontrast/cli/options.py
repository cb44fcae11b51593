"""Options, error handling and result printing that the commands have in common."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from recontrast.errors import RecontrastError, UsageError, format_error, translate_memory_errors

if TYPE_CHECKING:
    from recontrast.datasets.runner import SubjectResult

_MAX_LISTED_FAILURES = 10


def make_option(metavar: str, description: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=description)


def make_flag(name: str, description: str) -> Any:
    return typer.Option(name, help=description)


CohortArgument = Annotated[Path, typer.Argument(help="A directory of subjects, or a table from `recontrast scan`.")]
OutputOption = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The output directory.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON to standard output.")]
AllowOption = Annotated[
    list[str] | None,
    typer.Option(metavar="CHECK", help="Override a check: skull, size, contrast, axes or alignment. Repeatable."),
]
ModelOption = Annotated[Path | None, typer.Option(metavar="FILE", help="A model.onnx. Default: the bundled model.")]
CacheOption = Annotated[Path | None, make_option("DIR", "The preprocessing cache. Default: in the output directory.")]
WatermarkKeyOption = Annotated[
    str | None, make_option("KEY", "A private watermark key. Default: the public key.", "--key")
]
AllowSyntheticOption = Annotated[
    bool, typer.Option("--allow-synthetic", help="Accept a synthetic scan as ground truth.")
]
RoutesOption = Annotated[
    str | None,
    make_option("WHICH", "Inputs to score from: t1; main (the default), T1 and all others; all, every subset."),
]
UncertaintyOption = Annotated[
    bool, make_flag("--uncertainty", "Also predict a map of each synthetic scan's expected error.")
]
BestOption = Annotated[
    bool, make_flag("--best", "Test-time augmentation with four passes: slightly more accurate, slower.")
]
LabelsOption = Annotated[
    str | None,
    make_option(
        "SCHEME",
        "The tumour labels' scheme: brats2015, brats2021, brats2023, brats2024, brats-ped2024, decathlon, whole or a "
        "dataset.json. Default: the dataset's or the collection's.",
    ),
]
ParticipantLabelOption = Annotated[
    list[str] | None, make_option("ID", "Use only this patient. Repeatable.", "--participant-label")
]
SlicesOption = Annotated[bool, typer.Option("--slices", help="Add the paper's slice-wise scores.")]
BrasynOption = Annotated[
    bool, typer.Option("--brasyn", help="Add the BraSyn challenge's SSIM, which needs tumour labels.")
]


def get_arguments(context: typer.Context, *excluded_names: str) -> dict[str, Any]:
    """Return the parsed arguments of `context` that are set, except `excluded_names`, as keywords for the API."""
    return drop_unset_arguments({name: value for name, value in context.params.items() if name not in excluded_names})


def drop_unset_arguments(parameters: dict[str, Any]) -> dict[str, Any]:
    """Drop the `parameters` that are None, so that the library's defaults apply."""
    return {name: value for name, value in parameters.items() if value is not None}


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a user error as one line, and exit with status 2 for a `UsageError` or 1 otherwise."""
    try:
        with translate_memory_errors():
            yield
    except (RecontrastError, OSError) as error:
        typer.echo(f"Error: {format_error(error)}", err=True)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from error


def print_results_and_exit(results: Sequence["SubjectResult"], output: Path | None, *, as_json: bool) -> NoReturn:
    """Print `results`, and exit with status 1 if any subject failed.

    `output` is the output directory of a cohort. If it is None, the paths of the output scans are printed instead.
    """
    failed_ids = [result.id for result in results if result.error]
    if as_json:
        typer.echo(json.dumps({"subjects": [result.to_dict() for result in results]}))
    else:
        for path in [output] if output else [path for result in results for path in result.outputs.values()]:
            typer.echo(path)
    if failed_ids and output:
        listing = ", ".join(failed_ids[:_MAX_LISTED_FAILURES])
        suffix = " and more" if len(failed_ids) > _MAX_LISTED_FAILURES else ""
        typer.echo(f"Error: {len(failed_ids)} of {len(results)} subjects failed: {listing}{suffix}", err=True)
    raise typer.Exit(1 if failed_ids else 0)
