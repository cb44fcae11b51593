"""`recontrast card`."""

from pathlib import Path
from typing import Annotated

import typer

import recontrast
from recontrast.cli.options import JsonOption, exit_on_error
from recontrast.contrast import join_labels


def card(
    model: Annotated[Path | None, typer.Argument(help="A model.onnx. Default: the bundled model.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's training history, validation scores and terms of use."""
    with exit_on_error():
        loaded_model = recontrast.Model(model)
    typer.echo(loaded_model.card.model_dump_json(indent=2) if as_json else _format_card(loaded_model))


def _format_card(model: "recontrast.Model") -> str:
    model_card = model.card
    steps = model_card.steps + sum(stage.steps for stage in model_card.earlier)
    minutes = model_card.minutes + sum(stage.minutes for stage in model_card.earlier)
    lines = [f"Model {model.id}: {steps} steps, {minutes:.1f} minutes, {len(model_card.data.subjects)} subjects"]
    if model_card.kept_step not in (None, model_card.steps):
        lines.append(f"It has the weights of its last run's step {model_card.kept_step}, the best in validation.")
    if direction := model_card.route:
        lines.append(f"It only makes {join_labels(direction.targets)} from {join_labels(direction.sources)}.")
    lines += [*(stage.command for stage in model_card.earlier), model_card.command]
    calibration = [model_card.calibration.format_summary()] if model_card.calibration else []
    return "\n\n".join(["\n".join(lines), format_score_table(model), *calibration, model_card.data.terms])


def format_score_table(model: "recontrast.Model") -> str:
    """Format the validation scores of `model` as a plain-text table with one row per direction."""
    from tabulate import tabulate

    if not model.card.scores:
        return "No subject was held out, so the model has no scores."
    headers = ["From", "To", "Subjects", "Brain PSNR", "Brain SSIM", "Lesion contrast kept"]
    headers += ["Enhancement Dice", "False enhancement, ml"]
    rows = [
        (
            join_labels(row.sources),
            row.target.label,
            row.subjects,
            row.brain_psnr,
            row.brain_ssim,
            row.lesion_contrast_kept,
            row.enhancement_dice,
            row.false_enhancement_ml,
        )
        for row in model.card.scores
    ]
    return tabulate(rows, headers, tablefmt="plain", floatfmt=("", "", "", ".2f", ".3f", ".2f", ".2f", ".1f"))
