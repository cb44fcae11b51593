"""`compare`, its statistics, and tables saved by spreadsheet programs."""

import csv
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from recontrast import Contrast, RecontrastError, compare
from recontrast.evaluation.score_table import ScoreDirection, ScoreTable
from recontrast.io.tables import read_table, write_table
from recontrast.metrics.statistics import adjust_p_values_holm

DIRECTION = ScoreDirection((Contrast.T1,), Contrast.T2)
PSNRS_A = 20 + 2 * np.random.default_rng(0).normal(size=60)
PSNRS_B = PSNRS_A + 0.2 + 0.3 * np.random.default_rng(1).normal(size=60)


def write_scores(path, psnrs, names=None, direction=DIRECTION, **extra_scores):
    table = ScoreTable()
    for index, psnr in enumerate(psnrs):
        scores = {"brain": {"psnr": psnr}} | {protocol: rows[index] for protocol, rows in extra_scores.items()}
        table.add(names[index] if names else f"{index:03}", direction, "model", scores)
    table.write(path)
    return path


@pytest.fixture
def tables(tmp_path):
    return write_scores(tmp_path / "a_1.csv", PSNRS_A), write_scores(tmp_path / "b&c.csv", PSNRS_B)


def test_compare_intervals_are_paired_and_match_student_t(tables):
    [actual] = compare(*tables).differences
    for interval, sample in ((actual.a, PSNRS_A), (actual.b, PSNRS_B), (actual.difference, PSNRS_B - PSNRS_A)):
        expected = stats.ttest_1samp(sample, 0).confidence_interval()
        assert interval == pytest.approx((sample.mean(), *expected), abs=0.06 * (expected.high - expected.low))
    assert actual.difference.low > 0 > actual.b.low - actual.a.high
    assert compare(*tables) == compare(*tables)


def test_compare_p_value_is_exact_for_small_samples(tmp_path):
    [actual] = compare(
        write_scores(tmp_path / "a.csv", PSNRS_A[:8]), write_scores(tmp_path / "b.csv", PSNRS_B[:8])
    ).differences
    ranks = stats.rankdata(np.abs(PSNRS_B - PSNRS_A)[:8])
    sums = np.abs(np.array(list(itertools.product((-1, 1), repeat=8))) @ ranks)
    assert actual.p == pytest.approx(np.mean(sums >= abs(np.sign(PSNRS_B - PSNRS_A)[:8] @ ranks)))
    [identical] = compare(tmp_path / "a.csv", tmp_path / "a.csv").differences
    assert (identical.difference, identical.p) == ((0, 0, 0), 1)


def test_adjust_p_values_holm_matches_known_values():
    assert adjust_p_values_holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])


def test_compare_groups_repeated_visits_by_patient(tables, tmp_path):
    names = [f"sub-{index:03}_ses-{visit}" for index in range(60) for visit in range(4)]
    repeated = (
        write_scores(tmp_path / f"{name}.csv", np.repeat(scores, 4), names)
        for name, scores in (("c", PSNRS_A), ("d", PSNRS_B))
    )
    [once] = compare(*tables).differences
    [four_times] = compare(*repeated).differences
    assert (*four_times.difference, four_times.p) == pytest.approx((*once.difference, once.p))


def test_compare_lesion_contrast_is_ratio_of_sums(tmp_path):
    lesions = [{"truth": t, "prediction": p, "kept": p / t} for t, p in ((0.001, 0.1), (0.5, 0.2), (0.499, 0.3))]
    path = write_scores(tmp_path / "a.csv", PSNRS_A[:3], lesion_contrast=lesions)
    [actual] = compare(path, path, measures=["lesion_contrast.kept"]).differences
    assert actual.a.mean == pytest.approx(0.6)


def test_compare_uses_common_subjects_and_matches_unknown_sources(tables, tmp_path):
    comparison = compare(
        tables[0], write_scores(tmp_path / "c.csv", PSNRS_B[:50], direction=ScoreDirection((), Contrast.T2))
    )
    [actual] = comparison.differences
    assert (actual.route, actual.subjects, actual.a.mean) == (DIRECTION, 50, pytest.approx(PSNRS_A[:50].mean()))
    assert "Left out: 10 subjects" in comparison.text()
    with pytest.raises(RecontrastError, match="no subject with the same direction"):
        compare(
            tables[0],
            write_scores(tmp_path / "d.csv", PSNRS_B, direction=ScoreDirection((Contrast.T1,), Contrast.FLAIR)),
        )


def test_compare_formats_contain_same_values(run_cli, tables, tmp_path):
    [row] = csv.DictReader(run_cli("compare", *tables, "--format", "csv").stdout.splitlines())
    gain = "{:+.2f} [{:+.2f}, {:+.2f}]".format(*(float(row[f"difference{suffix}"]) for suffix in ("", "_low", "_high")))
    assert f"| {gain} | < 0.001 |" in run_cli("compare", *tables).stdout
    assert (
        run_cli("compare", *tables, write_scores(tmp_path / "d.csv", PSNRS_A), "-o", tmp_path / "table.tex").exit_code
        == 0
    )
    assert f"& {gain} & $<$ 0.001 &" in (tmp_path / "table.tex").read_text()
    assert r"a\_1; b\&c" in (tmp_path / "table.tex").read_text()
    assert "--overwrite" in run_cli("compare", *tables, "-o", tmp_path / "table.tex").stderr
    assert (
        run_cli("compare", *tables, "--measure", "psnr").exit_code
        == run_cli("compare", *tables, "--format", "pdf").exit_code
        == 2
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: "\ufeffScores, as of May\n\n" + text.upper().replace("\n", "\n,,,,,,,,\n"),
    ],
)
def test_score_table_read_accepts_spreadsheet_dialects(tables, convert):
    before = compare(*tables)
    tables[1].write_text(convert(tables[1].read_text()), encoding="utf-8")
    assert compare(*tables) == before


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda text: text.encode("utf-16"), "save a table from `recontrast validate` as 'CSV UTF-8'"),
        (lambda text: text.replace("subject", "name").encode(), "a header with the columns subject"),
        (lambda text: text.replace("001,", "000,").encode(), "line 3: subject must be non-empty and unique"),
        (lambda text: text.replace("psnr,", "psnr,x", 1).encode(), "line 2: expected a number, got 'x20"),
        (
            lambda text: text.replace(",model,", ",model.,", 1).encode(),
            "line 2: method must be one of .*, got 'model.'",
        ),
        (lambda text: (text + "Total,,,,,,3\n").encode(), "target is empty"),
        (lambda text: text.replace(",2\n", ",3\n").encode(), "newer recontrast"),
    ],
)
def test_score_table_read_rejects_invalid_table(tables, corrupt, expected_message):
    tables[0].write_bytes(corrupt(tables[0].read_text()))
    with pytest.raises(RecontrastError, match=expected_message):
        compare(*tables)


@given(st.lists(st.text("'=+-@,;\"é1 \n", min_size=1).map(str.strip).filter(bool), max_size=5))
def test_write_table_round_trips_text_and_escapes_formulas(tmp_path_factory, names):
    write_table(path := tmp_path_factory.mktemp("table") / "t.csv", ["name", "n"], [(name, -1) for name in names])
    assert [row.cells for row in read_table(path, ["name"], "a table")] == [{"name": name, "n": "-1"} for name in names]
    with path.open(encoding="utf-8-sig", newline="") as stream:
        assert not any(row[0][0] in "=+-@" for row in csv.reader(stream))


def test_compare_command_never_replaces_compared_table(run_cli, tables):
    content = tables[1].read_bytes()
    result = run_cli("compare", *tables, "-o", tables[1], "--overwrite")
    assert (result.exit_code, tables[1].read_bytes()) == (2, content)
    assert "is an input" in result.stderr
