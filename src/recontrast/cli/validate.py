"""`recontrast validate` and `recontrast compare`."""

from pathlib import Path
from typing import Annotated

import typer

import recontrast
from recontrast.cli.options import (
    AllowOption,
    AllowSyntheticOption,
    BestOption,
    BrasynOption,
    CacheOption,
    CohortArgument,
    LabelsOption,
    ModelOption,
    OutputOption,
    OverwriteOption,
    ParticipantLabelOption,
    RoutesOption,
    SlicesOption,
    UncertaintyOption,
    exit_on_error,
    get_arguments,
    make_flag,
    make_option,
)


def validate(
    context: typer.Context,
    cohort: CohortArgument,
    output: OutputOption,
    model: ModelOption = None,
    predictions: Annotated[Path | None, make_option("DIR", "Score another tool's synthetic scans instead.")] = None,
    sources: Annotated[
        str | None, make_option("LIST", "The predictions' input contrasts, such as t1,t2.", "--from")
    ] = None,
    routes: RoutesOption = None,
    uncertainty: UncertaintyOption = False,
    best: BestOption = False,
    labels: LabelsOption = None,
    participant_labels: ParticipantLabelOption = None,
    segmenter: Annotated[
        str | None, make_option("COMMAND", "Your segmenter, with {t1} {t1c} {t2} {flair} {out}.")
    ] = None,
    segmenter_labels: Annotated[
        str | None, make_option("SCHEME", "The scheme of the segmenter's labels, as for --labels.")
    ] = None,
    slices: SlicesOption = False,
    brasyn: BrasynOption = False,
    blind: Annotated[bool, make_flag("--blind", "Also write a reader study, blind.html.")] = False,
    cache: CacheOption = None,
    allow: AllowOption = None,
    allow_seen: Annotated[bool, make_flag("--allow-seen", "Accept subjects that the model was trained on.")] = False,
    allow_synthetic: AllowSyntheticOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Hold out each acquired contrast, synthesise it, and score it and two baselines."""
    arguments = get_arguments(context)
    with exit_on_error():
        validation = recontrast.validate(**arguments)
    typer.echo(f"{validation.summary}\n{validation.scores}\n{validation.report}")
    raise typer.Exit(1 if validation.failed else 0)


def compare(
    tables: Annotated[list[Path], typer.Argument(help="scores.csv files from validate, or their directories.")],
    measure: Annotated[
        list[str] | None, make_option("NAME", "Such as brain.psnr. Repeatable. Default: the primary measures.")
    ] = None,
    format: Annotated[
        str | None, make_option("NAME", "markdown, csv or latex. Default: from the output's extension.")
    ] = None,
    output: Annotated[
        Path | None, make_option("FILE", "Write to this file instead of standard output.", "--output", "-o")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Compare models on the same subjects, or one with its baselines, with intervals and paired tests."""
    from recontrast.evaluation.compare import resolve_table_format

    format = resolve_table_format(format, output)
    with exit_on_error():
        comparison = recontrast.compare(*tables, measures=measure or ())
        if output:
            comparison.save(output, format, overwrite=overwrite)
        else:
            typer.echo(comparison.text(format).replace("\r\n", "\n"), nl=False)
    for note in comparison.notes if format == "csv" else ():
        typer.echo(f"Note: {note}", err=True)
