"""Tests of the text tables."""

from recontrast.visualization.tables import TextTable

TABLE = TextTable(["Name", "Gain"], [["a|b & \\hline", "-0.50"]], ["A note."])


def test_to_markdown_escapes_cells_and_preserves_number_formatting():
    header, rule, *remainder = TABLE.to_markdown().splitlines()
    assert header == "| Name | Gain |"
    assert set(rule) == {"|", "-"}
    assert remainder == [r"| a\|b & \\hline | -0.50 |", "", "A note."]


def test_to_latex_escapes_cells_and_uses_booktabs_rules():
    assert [line.strip() for line in TABLE.to_latex().splitlines()] == [
        r"\begin{tabular}{ll}",
        r"\toprule",
        r"Name & Gain \\",
        r"\midrule",
        r"a$|$b \& \textbackslash{}hline & $-$0.50 \\",
        r"\bottomrule",
        r"\end{tabular}",
        "% A note.",
    ]
