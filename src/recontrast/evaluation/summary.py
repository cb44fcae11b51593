"""Summary tables of a cohort's scores, for the model and its baselines."""

from collections.abc import Sequence

from recontrast.evaluation.score_table import (
    ACQUIRED,
    BASELINES,
    FLAG_TITLES,
    METHOD_TITLES,
    MODEL,
    UNKNOWN_LABELS,
    UNKNOWN_SEGMENTER_LABELS,
    Measure,
    ScoreDirection,
    ScoreKey,
    ScoreTable,
)
from recontrast.metrics.image import METRICS
from recontrast.metrics.statistics import (
    PatientSample,
    compute_bootstrap_interval,
    compute_sample_mean,
    compute_wilcoxon_p_value,
)
from recontrast.visualization.tables import TextTable, format_interval

PSNR = Measure("brain", "psnr")
SSIM = Measure("brain", "ssim")
LESION_CONTRAST = Measure("lesion_contrast", "kept")
ENHANCEMENT = (Measure("enhancement", "dice"), Measure("false_enhancement", "ml"))
SHARPNESS = Measure("sharpness", "kept")
COVERAGE = Measure("uncertainty", "coverage")
UNCERTAINTY = (Measure("uncertainty", "spearman"), COVERAGE)
PRIMARY_MEASURES = (PSNR, SSIM, Measure("tumour", "psnr"), LESION_CONTRAST, *ENHANCEMENT, SHARPNESS)
MIN_PATIENT_COUNT = 10

_MIN_GAIN = {PSNR: 0.01, SSIM: 0.001}
_SIGNIFICANCE_LEVEL = 0.05
_MIN_VERDICT_PATIENT_COUNT = 6  # the two-sided Wilcoxon p of n patients is at least 2 ** (1 - n)
_ACCEPTABLE_COVERAGE = (0.85, 0.95)
_FLAG_WARNINGS = {
    flag: f"Not a fair test: for {{}} of the subjects, {title}." for flag, title in FLAG_TITLES.items()
} | {
    UNKNOWN_LABELS: "For {} of the subjects, only the whole tumour is used, also as the lesion of T1c, because the "
    "label scheme is unknown or ambiguous; set --labels.",
    UNKNOWN_SEGMENTER_LABELS: "For {} of the subjects, only the segmenter's whole tumour is scored, because its label "
    "scheme is unknown; set --segmenter-labels.",
}
_PROTOCOL_TITLES = {
    "brain": "Brain",
    "tumour": "Tumour",
    "volume": "Whole volume, background included",
    "uncertainty": "The map of expected error: its rank correlation with the error, and its 90% interval's coverage",
    "slices": "By slice, as in the paper",
    "brasyn": "BraSyn's SSIM",
    "segmentation": "Your segmenter, against the tumour labels",
    "agreement": "Your segmenter, against its own result on the acquired scans",
}


def build_summary_table(table: ScoreTable) -> TextTable:
    """Tabulate the primary measures of `table` with their intervals, and compare each direction with the baselines."""
    measures = [measure for measure in PRIMARY_MEASURES if measure in table.get_measures()]
    rows = []
    for direction in table.get_routes():
        for method in (MODEL, *BASELINES):
            if subjects := table.values.get(ScoreKey(direction, method, PSNR)):
                cells = [
                    _format_mean(table, ScoreKey(direction, method, measure), with_interval=method == MODEL)
                    for measure in measures
                ]
                conclusion = _format_conclusion(table, direction) if method == MODEL else ""
                rows.append([*_format_row_labels(direction, method), str(len(subjects)), *cells, conclusion])
    header = ["From", "To", "Method", "Subjects", *(measure.title for measure in measures), "Against the baselines"]
    notes = ["Means over the subjects, with 95% bootstrap intervals over the patients."]
    return TextTable(header, rows, [*notes, *collect_warnings([table])])


def build_detail_tables(table: ScoreTable) -> dict[str, TextTable]:
    """Tabulate the means of `table` for each protocol. Return the tables by title."""
    text_tables = {}
    for protocol, title in _PROTOCOL_TITLES.items():
        if measures := [measure for measure in table.get_measures() if measure.protocol == protocol]:
            rows = [
                [
                    *_format_row_labels(direction, method),
                    *(
                        _format_mean(table, ScoreKey(direction, method, measure), with_count=True)
                        for measure in measures
                    ),
                ]
                for direction in table.get_routes()
                for method in (MODEL, *BASELINES, ACQUIRED)
                if ScoreKey(direction, method, measures[0]) in table.values
            ]
            names = (
                measure.metric.upper() if measure.metric in METRICS else measure.title.partition(" ")[2]
                for measure in measures
            )
            text_tables[title] = TextTable(["From", "To", "Method", *names], rows)
    return text_tables


def compare_with_baselines(table: ScoreTable, direction: ScoreDirection) -> str:
    """Describe whether the model outperforms the baselines in `direction`.

    It is better in a measure if, against every baseline, the interval of its paired gain is above `_MIN_GAIN` and
    Wilcoxon's test is significant. It is no better if its mean gain over some baseline is not above `_MIN_GAIN`.
    """
    samples = {measure: _get_paired_samples(table, direction, measure) for measure in (PSNR, SSIM)}
    if not all(samples.values()):
        return "no baseline"
    higher = [
        measure
        for measure, pairs in samples.items()
        if all(compute_sample_mean(a) - compute_sample_mean(b) > _MIN_GAIN[measure] for a, b in pairs)
    ]
    if not higher:
        return "no better than the baselines"
    patient_count = min(sample.shape[1] for measure in higher for sample, _ in samples[measure])
    if patient_count < _MIN_VERDICT_PATIENT_COUNT:
        return f"too few patients for a verdict ({patient_count}; it takes {_MIN_VERDICT_PATIENT_COUNT})"
    match [measure for measure in higher if all(_is_significant(*pair, measure) for pair in samples[measure])]:
        case []:
            return "no significant gain"
        case [only_measure]:
            return f"better in {only_measure.metric.upper()} only"
        case _:
            return "better"


def _get_paired_samples(
    table: ScoreTable, direction: ScoreDirection, measure: Measure
) -> list[tuple[PatientSample, PatientSample]]:
    """Return the samples of the model and of each baseline, on the subjects that have both."""
    model_key = ScoreKey(direction, MODEL, measure)
    return [
        (table.get_patient_sample(model_key, subjects), table.get_patient_sample(baseline_key, subjects))
        for baseline_key in (ScoreKey(direction, method, measure) for method in BASELINES)
        if (subjects := table.get_finite_values(model_key).keys() & table.get_finite_values(baseline_key))
    ]


def _is_significant(sample: PatientSample, baseline: PatientSample, measure: Measure) -> bool:
    return (
        compute_bootstrap_interval(sample, baseline).low > _MIN_GAIN[measure]
        and compute_wilcoxon_p_value(sample, baseline) < _SIGNIFICANCE_LEVEL
    )


def _format_conclusion(table: ScoreTable, direction: ScoreDirection) -> str:
    """Return the verdict on `direction`, followed by its intervals' coverage if outside `_ACCEPTABLE_COVERAGE`."""
    conclusion = compare_with_baselines(table, direction)
    key = ScoreKey(direction, MODEL, COVERAGE)
    if subjects := table.get_finite_values(key):
        coverage = round(compute_sample_mean(table.get_patient_sample(key, subjects)), 2)
        if not _ACCEPTABLE_COVERAGE[0] <= coverage <= _ACCEPTABLE_COVERAGE[1]:
            return f"{conclusion}; its 90% interval covers {coverage:.0%}"
    return conclusion


def collect_warnings(tables: Sequence[ScoreTable]) -> list[str]:
    """Return warnings about flagged subjects and small sample sizes in `tables`."""
    notes = []
    for flag, warning in _FLAG_WARNINGS.items():
        if subjects := {subject for table in tables for subject, flags in table.flags.items() if flag in flags}:
            notes.append(warning.format(len(subjects)))
    if min(len({*map(table.get_patient, table.get_subject_ids())}) for table in tables) < MIN_PATIENT_COUNT:
        notes.append(f"With fewer than {MIN_PATIENT_COUNT} patients, an interval is narrower than it should be.")
    return notes


def _format_row_labels(direction: ScoreDirection, method: str) -> list[str]:
    return [direction.source_label, direction.target.label, METHOD_TITLES[method]]


def _format_mean(table: ScoreTable, key: ScoreKey, *, with_interval: bool = False, with_count: bool = False) -> str:
    """Format the mean of `key`. `with_count` appends the number of finite values if some are not finite."""
    subjects = table.get_finite_values(key)
    all_values = table.values.get(key, {})
    if not subjects:
        return str(max(all_values.values(), default="")).replace("nan", "")
    sample = table.get_patient_sample(key, subjects)
    decimals = key.measure.decimals
    text = (
        format_interval(compute_bootstrap_interval(sample), decimals)
        if with_interval
        else f"{compute_sample_mean(sample):z.{decimals}f}"
    )
    return f"{text} ({len(subjects)} of {len(all_values)})" if with_count and len(subjects) < len(all_values) else text
