"""Synthesis of one subject: validate the arguments, preprocess, generate and watermark."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from recontrast.contrast import Contrast, join_labels
from recontrast.datasets.discovery import infer_subject_id
from recontrast.datasets.runner import SubjectResult
from recontrast.errors import RecontrastError, UsageError, translate_memory_errors
from recontrast.inference.domain_shift import format_domain_shift_warnings
from recontrast.inference.generation import generate_contrasts
from recontrast.inference.options import SynthesisOptions
from recontrast.inference.result import Synthesis, parse_output_format
from recontrast.io.inputs import protect_inputs
from recontrast.io.location import Locator
from recontrast.io.reader import VolumeSource
from recontrast.models.model import Model
from recontrast.preprocessing.checks import Check
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.pipeline import load_acquired_scans, preprocess_subject
from recontrast.provenance.watermark.codec import WatermarkEncoder
from recontrast.typing import PathLike
from recontrast.utils.parallel import choose_thread_count, map_in_threads
from recontrast.volume import Volume


def synthesize(
    *,
    t1: VolumeSource | None = None,
    t1c: VolumeSource | None = None,
    t2: VolumeSource | None = None,
    flair: VolumeSource | None = None,
    to: str | Iterable[Contrast | str] | None = None,
    mask: VolumeSource | None = None,
    model: Model | PathLike | None = None,
    allow: Iterable[Check | str] = (),
    reference: Contrast | str | None = None,
    cache: PathLike | None = None,
    uncertainty: bool = False,
    best: bool = False,
    mark: bool = True,
    key: str | None = None,
    memory_gb: float | None = None,
) -> Synthesis:
    """Synthesise the missing contrasts of one subject from its acquired scans.

    Args:
        t1: The T1 scan, as a path or a `Volume`, in any orientation, voxel size and intensity scale. Without the
            `clinical` extra it must be skull-stripped and registered to the other scans.
        t1c: The contrast-enhanced T1 scan, with the same requirements.
        t2: The T2 scan.
        flair: The FLAIR scan.
        to: The target contrasts, as a list or as `"t2,flair"`. By default, all missing contrasts.
        mask: A brain mask, which replaces automatic skull stripping.
        model: A `Model` or its path. By default, the bundled model.
        allow: The input checks to override: `skull`, `size`, `contrast`, `axes`, `alignment`.
        reference: The input contrast that defines the output grid. By default, the one with the highest resolution.
        cache: A directory in which to cache brain masks and registrations.
        uncertainty: Also predict a map of each output's expected absolute error.
        best: Use test-time augmentation: average four predictions from flipped and shifted inputs.
        mark: Embed the provenance watermark in the voxels.
        key: The watermark key. By default the public key, which every installation detects.
        memory_gb: The memory limit above which inference is tiled. By default, half of the available memory.

    Returns:
        The synthetic volumes by contrast, on the reference grid.

    Raises:
        RecontrastError: An input or the model is invalid. The message names the file and the cause.

    Example:
        >>> synthesis = synthesize(t1="t1.nii.gz")
        >>> synthesis["t2"].shape
        (240, 240, 155)
        >>> paths = synthesis.save("out", subject="007")
    """
    inputs = {
        contrast: source for contrast, source in zip(Contrast, (t1, t1c, t2, flair), strict=True) if source is not None
    }
    if not inputs:
        raise UsageError("no input scan; expected at least one of --t1, --t1c, --t2 and --flair")
    options = SynthesisOptions.parse(
        to=to,
        allow=allow,
        reference=reference,
        cache=cache,
        memory_gb=memory_gb,
        uncertainty=uncertainty,
        best=best,
        mark=mark,
        key=key,
    )
    if options.reference and options.reference not in inputs:
        raise UsageError(
            f"reference (--reference) must be one of the inputs ({join_labels(inputs)}), got {options.reference.label}"
        )
    scans, notes = load_acquired_scans(inputs, options.key)
    if conflicts := [contrast for contrast in options.to if contrast in scans]:
        raise UsageError(f"{join_labels(conflicts)} is both an input and a target (--to); remove it from one of them")
    model = model if isinstance(model, Model) else Model(model)
    targets = options.to or [contrast for contrast in model.targets if contrast not in scans]
    return synthesize_from_scans(scans, notes, targets, mask, model, options)


def synthesize_to_directory(
    output: Path, *, id: str = "", format: str = "nifti", report: bool = False, overwrite: bool = False, **options: Any
) -> SubjectResult:
    """Call `synthesize` with `options`, and save the volumes in the directory `output`.

    The subject `id` defaults to the one in the first scan's path. `UsageError` is raised; any other `RecontrastError`
    is returned as a failed result.
    """
    subject_id = id
    try:
        with translate_memory_errors():
            parse_output_format(format)
            locations = {contrast.value: Locator()(options[contrast]) for contrast in Contrast if contrast in options}
            subject_id = subject_id or next(map(infer_subject_id, locations.values()), "")
            options.update(locations)
            synthesis = synthesize(**options)
            with protect_inputs(*locations.values(), options.get("mask")):  # includes unused and blank scans
                paths = synthesis.save(output, subject_id, format=format, report=report, overwrite=overwrite)
    except UsageError:
        raise
    except RecontrastError as error:
        return SubjectResult.from_error(subject_id, error)
    return SubjectResult(subject_id, "ok", paths, synthesis.notes)


def synthesize_from_scans(
    scans: Mapping[Contrast, Volume],
    notes: Iterable[str],
    targets: Sequence[Contrast],
    mask: VolumeSource | None,
    model: Model,
    options: SynthesisOptions,
) -> Synthesis:
    """Synthesise `targets` from `scans`, which are loaded and verified as acquired. `notes` are from loading them."""
    if options.uncertainty:
        model.require_heads()
    sources = _select_sources(model, list(scans), targets)
    if not targets:
        return Synthesis(
            {}, Exam(scans), model, (*notes, "no contrast that was asked for is missing, so none was made")
        )
    notes = list(notes)
    for contrast in scans:
        if contrast not in sources:
            notes.append(f"{contrast.label}: this model does not work from it, so it was not used")
    inputs = {contrast: scans[contrast] for contrast in sources}
    exam = preprocess_subject(inputs, mask, options.allow, reference=options.reference, cache=options.cache)
    volumes, uncertainty_maps, domain_shift = generate_contrasts(
        model,
        exam,
        targets,
        options.memory_gb,
        uncertainty=options.uncertainty,
        test_time_augmentation=options.test_time_augmentation,
    )
    encoders = [WatermarkEncoder(target, model.id, options.key) for target in targets if options.watermark]
    thread_count = choose_thread_count(exam.brains[exam.reference].data.size)
    watermarked_volumes = map_in_threads(lambda encoder: encoder(volumes[encoder.contrast]), encoders, thread_count)
    applied_encoders = {}
    for encoder, watermarked in zip(encoders, watermarked_volumes, strict=True):
        if watermarked:
            volumes[encoder.contrast] = watermarked
            applied_encoders[encoder.contrast] = encoder
        else:
            notes.append(f"{encoder.contrast.label}: its grid is too small to hold the mark, so it has only its labels")
    notes += [*exam.notes, *format_domain_shift_warnings(domain_shift)]
    return Synthesis(volumes, exam, model, tuple(notes), applied_encoders, uncertainty_maps, domain_shift)


def _select_sources(model: Model, acquired: list[Contrast], targets: Sequence[Contrast]) -> list[Contrast]:
    """Return the `acquired` contrasts that `model` takes as input. Raise if it cannot predict `targets` from them."""
    if (direction := model.card.route) is None:
        if unsupported := [contrast for contrast in (*acquired, *targets) if contrast not in model.card.contrasts]:
            raise RecontrastError(f"{model.path}: this model was not trained on {join_labels(unsupported)}")
        return acquired
    if not (set(direction.sources) <= set(acquired) and set(targets) <= set(direction.targets)):
        raise RecontrastError(
            f"{model.path}: this model only makes {join_labels(direction.targets)} from "
            f"{join_labels(direction.sources)}, got inputs {join_labels(acquired)}; use another model"
        )
    return direction.sources
