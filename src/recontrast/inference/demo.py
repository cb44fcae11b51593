"""Synthesis from the bundled ICBM152 2009a T1 template."""

from importlib.resources import files
from pathlib import Path

from recontrast.inference.subject import synthesize
from recontrast.io.atomic import require_absent, write_atomically
from recontrast.io.reader import load
from recontrast.visualization.sheet import plot_orthogonal_slices


def run_demo(output_directory: Path, *, overwrite: bool = False) -> list[Path]:
    """Write the synthetic T1c, T2 and FLAIR and a figure to `output_directory`. Return their paths in that order."""
    figure_path = output_directory.expanduser() / "demo.png"
    if not overwrite:
        require_absent([figure_path])
    template = load(str(files("recontrast") / "data" / "icbm152_2009a_t1.nii.gz"))
    synthesis = synthesize(t1=template)
    paths = synthesis.save(output_directory, "icbm152", overwrite=overwrite)
    volumes = {f"Synthetic {contrast.label}": volume for contrast, volume in synthesis.volumes.items()}
    figure = plot_orthogonal_slices({"T1 (input)": template} | volumes)
    write_atomically({figure_path: figure.savefig}, overwrite=overwrite)
    return [*paths.values(), figure_path]
