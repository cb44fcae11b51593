"""`recontrast calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

import recontrast
from recontrast.cli.options import (
    AllowOption,
    CohortArgument,
    ModelOption,
    OverwriteOption,
    exit_on_error,
    get_arguments,
    make_flag,
    make_option,
)


def calibrate(
    context: typer.Context,
    cohort: CohortArgument,
    output: Annotated[Path, make_option("FILE", "The model file to write, such as site.onnx.", "--output", "-o")],
    model: ModelOption = None,
    routes: Annotated[
        str | None,
        make_option("WHICH", "Inputs to calibrate for: t1; main (the default), T1 and all others; all, every subset."),
    ] = None,
    cache: Annotated[Path | None, make_option("DIR", "A preprocessing cache. Default: none.")] = None,
    allow: AllowOption = None,
    allow_seen: Annotated[bool, make_flag("--allow-seen", "Accept subjects that the model was trained on.")] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Fit a model's tone, blur, shading and uncertainty to a site's complete exams."""
    arguments = get_arguments(context)
    with exit_on_error():
        calibration = recontrast.calibrate(**arguments)
    typer.echo(f"{calibration.summary}\n\n{calibration.path}")
    raise typer.Exit(1 if calibration.failed else 0)
