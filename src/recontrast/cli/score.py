"""`recontrast score`."""

import json
import warnings
from pathlib import Path
from typing import Annotated

import typer

import recontrast
from recontrast.cli.options import (
    AllowSyntheticOption,
    BrasynOption,
    JsonOption,
    LabelsOption,
    SlicesOption,
    exit_on_error,
    get_arguments,
    make_option,
)


def score(
    context: typer.Context,
    truth: Annotated[Path, typer.Argument(help="The acquired scan, skull-stripped.")],
    prediction: Annotated[Path, typer.Argument(help="The synthetic scan, on the same grid.")],
    seg: Annotated[Path | None, typer.Option(metavar="FILE", help="Tumour labels.")] = None,
    labels: LabelsOption = None,
    contrast: Annotated[
        str | None, typer.Option(metavar="NAME", help="Selects the lesion region. Default: from the filenames.")
    ] = None,
    error: Annotated[Path | None, make_option("FILE", "Also score this uncertainty map of the prediction.")] = None,
    slices: SlicesOption = False,
    brasyn: BrasynOption = False,
    allow_synthetic: AllowSyntheticOption = False,
    as_json: JsonOption = False,
) -> None:
    """Score a synthetic scan against the acquired one."""
    arguments = get_arguments(context, "as_json")
    with exit_on_error(), warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", UserWarning)
        scores = recontrast.score(**arguments)
    for warning in caught_warnings:
        typer.echo(f"Warning: {warning.message}", err=True)
    typer.echo(json.dumps(scores, indent=2) if as_json else _format_scores(scores))


def _format_scores(scores: dict[str, dict[str, float]]) -> str:
    """Format the image metrics in `scores` as a table, followed by one line for each other protocol."""
    from tabulate import tabulate

    rows = [(protocol, *metrics.values()) for protocol, metrics in scores.items() if "psnr" in metrics]
    lines = [tabulate(rows, ["", *map(str.upper, scores["brain"])], tablefmt="plain", floatfmt=".4f")]
    for protocol, metrics in scores.items():
        title = protocol.replace("_", " ")
        if "kept" in metrics:
            lines.append(
                "{}: {prediction:.3f} against {truth:.3f} in the truth, {kept:.2f} kept".format(title, **metrics)
            )
        elif "psnr" not in metrics:
            values = (f"{name.replace('_', ' ')} {round(value, 4)}" for name, value in metrics.items())
            lines.append(f"{title}: {', '.join(values)}")
    return "\n".join(lines)
