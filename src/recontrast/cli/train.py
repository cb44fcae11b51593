"""`recontrast train`, `ablate` and `recipe`. A parameter has the name of its field in `training.Options`."""

from pathlib import Path
from typing import Annotated

import typer

import recontrast
from recontrast.cli.card import format_score_table
from recontrast.cli.options import (
    AllowOption,
    CacheOption,
    CohortArgument,
    LabelsOption,
    OutputOption,
    OverwriteOption,
    ParticipantLabelOption,
    RoutesOption,
    exit_on_error,
    get_arguments,
    make_option,
)

RecipeOption = Annotated[
    str | None, make_option("NAME|FILE", "dual-cyclegan (the default), paper, supervised or a TOML file.")
]
SourcesOption = Annotated[
    str | None, make_option("LIST", "Train one direction only: source contrasts, such as t1,t2.", "--from")
]
TargetsOption = Annotated[str | None, make_option("LIST", "Train one direction only: target contrasts.", "--to")]
PairedFractionOption = Annotated[float | None, make_option("F", "Treat only this fraction of the patients as paired.")]
InitOption = Annotated[str | None, make_option("MODEL", "Fine-tune this model.onnx, or the word bundled.")]
ValidationOption = Annotated[
    Path | None, make_option("DIR", "Validation subjects. Default: a tenth of the paired patients.")
]
StepsOption = Annotated[int | None, make_option("N", "The number of steps. Default: the recipe's.")]
VggOption = Annotated[str | None, make_option("NAME|FILE", "VGG16's weights. Default: download timm/vgg16.tv_in1k.")]
TermsOption = Annotated[Path | None, make_option("FILE", "The data's terms, for the model's card.")]
DeviceOption = Annotated[str | None, make_option("NAME", "auto (the default), cpu, cuda or cuda:N.")]
WorkersOption = Annotated[
    int | None, make_option("N", "Data loader processes. Default: 4 if the cohort exceeds the GPU, else 0.")
]
PrecisionOption = Annotated[str | None, make_option("NAME", "auto (the default), bf16 or fp32.")]


def train(
    context: typer.Context,
    cohort: CohortArgument,
    output: OutputOption,
    recipe: RecipeOption = None,
    sources: SourcesOption = None,
    targets: TargetsOption = None,
    without: Annotated[list[str] | None, make_option("PART", "Drop a loss, or unpaired. Repeatable.")] = None,
    paired_fraction: PairedFractionOption = None,
    init: InitOption = None,
    val: ValidationOption = None,
    labels: LabelsOption = None,
    participant_labels: ParticipantLabelOption = None,
    steps: StepsOption = None,
    minutes: Annotated[float | None, make_option("M", "Train for this duration instead of --steps.")] = None,
    pause_at: Annotated[int | None, make_option("N", "Stop at this step, to continue later with --resume.")] = None,
    seed: Annotated[
        int | None, make_option("S", "The seed of weight initialisation and patch sampling. Default: 0.")
    ] = None,
    keep: Annotated[str | None, make_option("WHICH", "The weights to export: best (the default) or last.")] = None,
    routes: RoutesOption = None,
    vgg: VggOption = None,
    terms: TermsOption = None,
    cache: CacheOption = None,
    device: DeviceOption = None,
    devices: Annotated[
        int | None, make_option("N", "Devices on each node. Default: torchrun's or srun's, or 1.")
    ] = None,
    workers: WorkersOption = None,
    precision: PrecisionOption = None,
    allow: AllowOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume from the run's checkpoint.")] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Train a model on a directory of subjects, paired or not, and write DIR/model.onnx."""
    arguments = get_arguments(context)
    with exit_on_error():
        from recontrast import training
        from recontrast.training.distributed import is_rank_zero

        path = training.train(**arguments)
        if is_rank_zero():
            typer.echo(format_score_table(recontrast.Model(path)), err=True)
            typer.echo(path)


def ablate(
    context: typer.Context,
    cohort: CohortArgument,
    output: OutputOption,
    seeds: Annotated[int | None, make_option("N", "Runs of each variant. Default: 3.")] = None,
    recipe: RecipeOption = None,
    sources: SourcesOption = None,
    targets: TargetsOption = None,
    paired_fraction: PairedFractionOption = None,
    init: InitOption = None,
    val: ValidationOption = None,
    labels: LabelsOption = None,
    participant_labels: ParticipantLabelOption = None,
    steps: StepsOption = None,
    vgg: VggOption = None,
    terms: TermsOption = None,
    cache: CacheOption = None,
    device: DeviceOption = None,
    workers: WorkersOption = None,
    precision: PrecisionOption = None,
    allow: AllowOption = None,
) -> None:
    """Train without each loss and the unpaired step in turn, and print the table. A rerun resumes."""
    arguments = get_arguments(context)
    with exit_on_error():
        from recontrast import training

        typer.echo(training.ablate(**arguments).read_text(encoding="utf-8"), nl=False)


def recipe(name: Annotated[str, typer.Argument(help="dual-cyclegan, paper or supervised.")]) -> None:
    """Print a built-in recipe, to save, edit and pass as --recipe."""
    with exit_on_error():
        from recontrast.training.recipe import find_recipe

        typer.echo(find_recipe(name).read_text(encoding="utf-8"), nl=False)
