"""Tests of recipe parsing and validation."""

import pytest
from training_helpers import make_recipe_text

from recontrast import RecontrastError
from recontrast.training.recipe import list_built_in_recipes, load_recipe

DEFAULT_RECIPE_TEXT = make_recipe_text("dual-cyclegan", {})


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (DEFAULT_RECIPE_TEXT.replace("\nbatch =", "\nbacth ="), r"sampling\.bacth: no such setting"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "not readable as TOML", id="nested-arrays"),
        pytest.param("a = " + "9" * 5000, "not readable as TOML", id="long-integer"),
        pytest.param("#" * 70_000, "expected a recipe of at most 65,536", id="large-file"),
        (make_recipe_text("supervised", {"patch": 20}), "multiple of 8"),
        (make_recipe_text("dual-cyclegan", {"patch": 16}), "at least 24, got 16"),
        (make_recipe_text("supervised", {"blocks": [1]}), "generator: 3 widths need 5 block counts"),
        (make_recipe_text("paper", {"width": 0}), r"generator\.width: .*greater"),
        (make_recipe_text("supervised", {"muon_rate": "0,01"}), r"not readable as TOML.*line \d+"),
        (make_recipe_text("supervised", {"voxel": "nan"}), r"losses\.voxel"),
        (make_recipe_text("supervised", {"voxel": 0, "squared": 0, "structural": 0}), "all weights are 0"),
        (make_recipe_text("dual-cyclegan", {"method": '"supervised"'}), 'require method = "dual-cyclegan"'),
        (make_recipe_text("paper", {"from": ["pd"]}), "from: expected a list of contrasts"),
        (make_recipe_text("paper", {"from": 1}), "from: expected a list of contrasts"),
        (make_recipe_text("paper", {"from": [], "to": []}), "requires a fixed direction"),
        (make_recipe_text("dual-cyclegan", {"uncertainty": 0}), "must be enabled together"),
        ("epochs = 3\n" + DEFAULT_RECIPE_TEXT, "either steps or epochs"),
    ],
    ids=lambda value: "recipe" if "\n" in value else value,
)
def test_load_recipe_error_names_invalid_setting(tmp_path, text, expected_message):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(RecontrastError, match=rf"custom\.toml: .*{expected_message}"):
        load_recipe(tmp_path / "custom.toml")


@pytest.mark.parametrize("name", list_built_in_recipes())
def test_load_recipe_accepts_bom_crlf_and_contrast_aliases(run_cli, tmp_path, name):
    text = run_cli("recipe", name).stdout.replace('["t1c", "t2", "flair"]', '"FLAIR, T2w, t1ce"')
    (tmp_path / "custom.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(tmp_path / "custom.toml") == load_recipe(name)
