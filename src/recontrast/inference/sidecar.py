"""The JSON sidecars of synthetic scans and uncertainty maps."""

import json
from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import version

from recontrast.contrast import Contrast
from recontrast.inference.domain_shift import DomainShiftReport, FeatureRange
from recontrast.metrics.image import INTERVAL_90_FACTOR
from recontrast.models.card import DirectionScores
from recontrast.models.model import Model

SIDECAR_FORMAT_VERSION = 1


def make_sidecar(
    target: Contrast,
    sources: Collection[Contrast],
    model: Model,
    *,
    key_kind: str,
    uncertainty_filename: str | None,
    domain_shift: DomainShiftReport,
    overrides: Collection[str],
    notes: Iterable[str],
) -> str:
    """Return the JSON sidecar of the synthetic `target`. It contains no path, because paths can identify patients."""
    caution = " It cannot rule out enhancement, nor show it." if target is Contrast.T1C else ""
    fields = {
        "SidecarVersion": SIDECAR_FORMAT_VERSION,
        "Synthetic": True,
        "Description": f"Synthetic {target.label}, computed and not acquired. For research, not diagnosis.{caution}",
        "Contrast": target,
        "SourceContrasts": list(sources),
        "SkullStripped": "skull" not in overrides,
        "Model": {
            "Id": model.id,
            "Terms": model.card.data.terms,
            "Calibrated": model.card.get_correction(sources, target) is not None,
        },
        "Validation": _serialize_scores(model.card.scores_of(sources, target)),
        "InputCheck": {contrast: _serialize_features(features) for contrast, features in domain_shift.items()},
        "ExpectedError": uncertainty_filename and {"File": uncertainty_filename, "Interval90": INTERVAL_90_FACTOR},
        "GeneratedBy": [{"Name": "recontrast", "Version": version("recontrast")}],
        "Mark": key_kind,
        "Overrides": list(overrides),
        "Notes": list(notes),
    }
    return json.dumps(fields, indent=2) + "\n"


def make_uncertainty_sidecar(target: Contrast, overrides: Collection[str]) -> str:
    """Return the JSON sidecar that BIDS requires for the uncertainty map of `target`."""
    description = f"The expected absolute error of the synthetic {target.label}, in its units. It is not a scan."
    fields = {"SidecarVersion": SIDECAR_FORMAT_VERSION, "Synthetic": True, "Description": description}
    return json.dumps(fields | {"SkullStripped": "skull" not in overrides}, indent=2) + "\n"


def _serialize_scores(scores: DirectionScores | None) -> dict[str, float | None] | None:
    """Serialise the model's validation `scores` for one direction, if it has any."""
    if scores is None:
        return None
    return {
        "Subjects": scores.subjects,
        "BrainPSNR": scores.brain_psnr,
        "BrainSSIM": scores.brain_ssim,
        "LesionContrastKept": scores.lesion_contrast_kept,
    }


def _serialize_features(features: Mapping[str, FeatureRange]) -> dict[str, object]:
    values = {
        name: {"Value": feature.value, "Trained": [feature.low, feature.high]} for name, feature in features.items()
    }
    return {"Familiar": all(feature.is_in_range for feature in features.values()), "Traits": values}
