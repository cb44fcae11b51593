"""`recontrast scan` and `recontrast export`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import recontrast
from recontrast.cli.options import (
    CacheOption,
    JsonOption,
    LabelsOption,
    OutputOption,
    OverwriteOption,
    ParticipantLabelOption,
    exit_on_error,
    make_option,
    print_results_and_exit,
)
from recontrast.contrast import join_labels


def scan(
    roots: Annotated[list[Path], typer.Argument(help="Directories with NIfTI, BraTS, BIDS, nnU-Net or DICOM.")],
    output: Annotated[Path, make_option("FILE", "The output table.", "--output", "-o")] = Path("cohort.csv"),
    participant_labels: ParticipantLabelOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a table of each subject's scans and how they were classified, to review and pass to other commands."""
    with exit_on_error():
        subjects = recontrast.scan(
            *roots, output=output, overwrite=overwrite, participant_labels=participant_labels or ()
        )
    counts = Counter(join_labels(subject.scans) for subject in subjects if not subject.problem)
    for contrasts, count in counts.most_common():
        typer.echo(f"{count:6}  {contrasts or 'only synthetic scans'}", err=True)
    if unresolved := [subject for subject in subjects if subject.problem]:
        typer.echo(f"{len(unresolved):6}  need a decision, such as {unresolved[0].id}: see the column `why`", err=True)
    if unused_count := sum(len(subject.unused) for subject in subjects):
        typer.echo(f"{unused_count:6}  images of these subjects are not used: see the column `unused`", err=True)
    typer.echo(output)


def export(
    synthesized: Annotated[Path, typer.Argument(help="The output directory of `synth COHORT`.")],
    output: OutputOption,
    nnunet: Annotated[
        Path | None, make_option("FILE", "Use this dataset.json's channels, extension and labels. Default: BraTS's.")
    ] = None,
    labels: LabelsOption = None,
    participant_labels: ParticipantLabelOption = None,
    cache: CacheOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write acquired and synthetic scans on a common grid, as input for a segmenter."""
    with exit_on_error():
        results = recontrast.export(
            synthesized,
            output,
            nnunet=nnunet,
            labels=labels,
            participant_labels=participant_labels or (),
            cache=cache,
            overwrite=overwrite,
        )
    print_results_and_exit(results, output, as_json=as_json)
