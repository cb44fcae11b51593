"""`recontrast verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from recontrast.cli.options import JsonOption, WatermarkKeyOption, exit_on_error

if TYPE_CHECKING:
    from recontrast.provenance.verify import VerificationResult


def verify(
    path: Annotated[Path, typer.Argument(help="A scan, or a directory of scans.")],
    key: WatermarkKeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Report whether scans have a synthetic header label or a watermark."""
    from recontrast.provenance import verify

    records = []
    with exit_on_error():
        for result in verify.verify_directory(path, key=key) if path.is_dir() else [verify.verify(path, key=key)]:
            records.append(asdict(result) | {"synthetic": result.synthetic})
            if not as_json:
                typer.echo(result.error or f"{result.file}: {_format_result(result)}")
    if as_json:
        single_scan = records[0] if len(records) == 1 else {}  # a file, or a directory with one DICOM series
        typer.echo(json.dumps(single_scan | ({"files": records} if path.is_dir() else {}), indent=2))
    raise typer.Exit(int(any(record["error"] for record in records)))


def _format_result(result: "VerificationResult") -> str:
    if not result.synthetic:
        return "no label and no mark found, which does not show that it was acquired"
    watermark_messages = {
        "decoded": f"mark: {result.contrast.label} from model {result.model}" if result.contrast else "a newer mark",
        "unreadable": "a mark is present but unreadable",
        "none": "no mark found",
    }
    label_message = f"label: {result.label!r}" if result.label else "no label"
    return f"synthetic; {label_message}; {watermark_messages[result.mark]}"
