"""`recontrast features`, `hide` and `reveal`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import recontrast
from recontrast.cli.options import JsonOption, OverwriteOption, drop_unset_arguments, exit_on_error, make_option
from recontrast.errors import RecontrastError, UsageError, summarize_error

ImageArgument = Annotated[Path, typer.Argument(help="A 2D image or a volume.")]
OutputFileOption = Annotated[Path, make_option("FILE", "The output file.", "--output", "-o")]
SecretKeyOption = Annotated[
    str,
    typer.Option(
        "--key",
        metavar="KEY",
        envvar="RECONTRAST_KEY",
        help="The secret key. Or set RECONTRAST_KEY.",
        show_envvar=False,
    ),
]

_MAX_MESSAGE_BYTES = 2**26  # exceeds the capacity of the largest image


def features(
    image: ImageArgument,
    output: OutputFileOption,
    keep: Annotated[
        float | None, make_option("FRACTION", "The fraction of coefficients to keep. Default: 0.05.")
    ] = None,
    solver: Annotated[str | None, make_option("NAME", "relaxation (the default), adaptive, cosine or haar.")] = None,
    side: Annotated[int | None, make_option("N", "The block size, a power of 2.")] = None,
    draw: Annotated[Path | None, make_option("FILE", "Plot the weights and the reconstruction, as PNG or SVG.")] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write an image's largest Cosine and Haar coefficients, and print the reconstruction error."""
    from recontrast.cosine_haar.image_io import load_image
    from recontrast.io.atomic import write_atomically
    from recontrast.io.inputs import protect_inputs
    from recontrast.io.location import Locator

    with exit_on_error(), protect_inputs(Locator()(image)):
        if draw and draw.resolve() == output.resolve():
            raise UsageError(f"--draw and --output must be different files, got {draw} for both")
        if draw and draw.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"--draw must have the extension .png, .svg or .pdf, got {draw}")
        loaded_image = load_image(image)
        image_features = recontrast.features(
            loaded_image, **drop_unset_arguments({"keep": keep, "solver": solver, "side": side})
        )
        writers = {output: image_features.make_writer()}
        if draw:
            from recontrast.cosine_haar.plots import plot_features

            writers[draw] = plot_features(loaded_image, image_features).savefig
        write_atomically(writers, overwrite=overwrite)
    summary = {
        "kept": len(image_features.values),
        "solver": image_features.solver,
        "side": image_features.side,
    } | image_features.scores
    template = "{kept:,} coefficients: RMSE {rmse:.4g}, PSNR {psnr:.2f} dB, SSIM {ssim:.4f}"
    typer.echo(json.dumps(summary) if as_json else template.format(**summary))


def hide(
    cover: ImageArgument,
    message: Annotated[Path, typer.Argument(help="Any file.")],
    output: OutputFileOption,
    key: SecretKeyOption,
    overwrite: OverwriteOption = False,
) -> None:
    """Encrypt a file and hide it in a 2D image or a volume."""
    from recontrast.io.inputs import protect_inputs

    with exit_on_error(), protect_inputs(message):
        try:
            with message.open("rb") as stream:
                content = stream.read(_MAX_MESSAGE_BYTES)
        except OSError as error:
            raise RecontrastError(f"{message}: {summarize_error(error)}") from error
        recontrast.hide(cover, content, key, output, overwrite=overwrite)
    typer.echo(output)


def reveal(
    image: ImageArgument, output: OutputFileOption, key: SecretKeyOption, overwrite: OverwriteOption = False
) -> None:
    """Extract and decrypt a hidden file."""
    from recontrast.io.atomic import write_atomically
    from recontrast.io.inputs import protect_inputs
    from recontrast.io.location import Locator

    with exit_on_error(), protect_inputs(Locator()(image)):
        message = recontrast.reveal(image, key)
        write_atomically({output: lambda temporary_path: temporary_path.write_bytes(message)}, overwrite=overwrite)
    typer.echo(output)
