"""The `recontrast` command."""

import io
import logging
import sys
from typing import Annotated

import typer

from recontrast.cli.calibrate import calibrate
from recontrast.cli.card import card
from recontrast.cli.cohort import export, scan
from recontrast.cli.cosine_haar import features, hide, reveal
from recontrast.cli.process import configure_process
from recontrast.cli.score import score
from recontrast.cli.synth import demo, synth
from recontrast.cli.train import ablate, recipe, train
from recontrast.cli.validate import compare, validate
from recontrast.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo,
    synth,
    scan,
    export,
    score,
    validate,
    compare,
    calibrate,
    train,
    ablate,
    recipe,
    card,
    verify,
    features,
    hide,
    reveal,
):
    app.command()(command)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(version("recontrast"))
        raise typer.Exit


@app.callback()
def _configure_logging(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Synthesise missing brain MRI contrasts. For research, not diagnosis."""
    logging.getLogger("nibabel.global").disabled = True  # it logs each header error before raising it


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # ids and paths may not be encodable in the locale
        sys.stdout.reconfigure(errors="backslashreplace" if sys.stdout.errors == "strict" else None)
    configure_process("" if {"-h", "--help"} & {*sys.argv} else "".join(sys.argv[1:2]))
    app(prog_name="recontrast")
