"""Tests of the HTML reports and figure files. Pages are opened in Chromium."""

import base64
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import read_csv, write_nifti, write_subject
from PIL import Image
from scipy import stats

from recontrast import load, validate

INJECTION_ID = "=<b onmouseover=alert(1)>&'é"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory, t1):
    """Validate two subjects, whose predictions have low and high noise. Return the output directory."""
    root = tmp_path_factory.mktemp("pages")
    for name, noise in ((INJECTION_ID, 0.02), ("noisy", 0.3)):
        truth = load(write_subject(root / "cohort", name, t1, ["t1", "t2"])["t2"])
        write_nifti(
            root / "predictions" / f"{name}_t2.nii",
            truth.data * np.random.default_rng(0).lognormal(0, noise, t1.shape),
            t1.affine,
        )
    validate(root / "cohort", root / "out", predictions=root / "predictions", sources="t1", blind=True)
    return root / "out"


def open_page(browser, path):
    browser.get(path.as_uri())
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
    assert not re.search(r'(src|href)="(?!data:)', path.read_text(encoding="utf-8"))
    assert browser.get_log("browser") == []
    return lambda selector: browser.find_elements("css selector", selector)


def test_validation_report_sorts_escapes_ids_and_swaps_panels(browser, output_directory):
    find_elements = open_page(browser, output_directory / "report.html")
    assert [title.text.partition(" mean")[0] for title in find_elements(".subject h3")] == ["noisy", INJECTION_ID]
    assert not find_elements("h3 b")
    assert {row["subject"] for row in read_csv(output_directory / "scores.csv")} == {"noisy", f"'{INJECTION_ID}"}
    assert [row.text.split()[2] for row in find_elements("table")[0].find_elements("css selector", "tr")[1:]] == [
        "Model",
        "Copy",
        "Look-up",
    ]
    panels = find_elements(".subject figure")[:4]
    assert [panel.get_attribute("class") for panel in panels] == ["input", "truth", "synthesis", "difference"]
    browser.execute_script("arguments[0].scrollIntoView()", panels[0])
    positions = [panel.rect["x"] for panel in panels]
    panels[1].click()
    assert [panels[index].rect["x"] for index in (0, 2, 1, 3)] == positions
    find_elements("body")[0].send_keys("f")
    assert [panel.rect["x"] for panel in panels] == positions


def test_reader_study_reports_accuracy_and_interval(browser, output_directory):
    find_elements = open_page(browser, output_directory / "blind.html")
    assert "noisy" not in browser.page_source
    key = browser.execute_script("return key")
    slices = find_elements("fieldset")
    assert (len(slices), sum(key)) == (8, 4)
    images = [element.get_attribute("src").partition(",")[2] for element in find_elements("fieldset img")]
    pixels = [np.asarray(Image.open(io.BytesIO(base64.b64decode(text))), float) for text in images]
    assert (
        key[np.argmax([np.abs(np.diff(element)).mean() for element in pixels])] == 1
    )  # the noisiest slice is synthetic
    find_elements("button")[0].click()
    assert find_elements("#result")[0].text == ""
    for index, (element, truth) in enumerate(zip(slices, key, strict=True)):
        element.find_elements("css selector", "input")[truth if index else 1 - truth].click()
    find_elements("button")[0].click()
    low = stats.beta.ppf(0.025, 7, 2)
    high = stats.beta.ppf(0.975, 8, 1)
    assert re.match(
        f"7 of 8 correct .* 88%, with a 95% interval of {low:.0%} to {high:.0%}. Guessing",
        find_elements("#result")[0].text,
    )
    assert len(find_elements("fieldset.incorrect")) == 1


def test_synthesis_report_shows_inputs_and_outputs(browser, run_synth, t1_file, tmp_path):
    run_synth("--t1", t1_file, "--report")
    find_elements = open_page(browser, tmp_path / "out" / "sub-p01_desc-synth_report.html")
    assert [title.text for title in find_elements("figcaption")] == [
        "Input: T1",
        "Synthetic T1c",
        "Synthetic T2",
        "Synthetic FLAIR",
    ]


def test_validate_writes_figures_as_png_and_svg(output_directory):
    images = sorted((output_directory / "figures").glob("*.png"))
    assert [path.stem for path in images if len(path.stem) < 10] == ["brain", "sub-noisy", "tumour"]
    for path in images:
        assert np.asarray(Image.open(path)).std() > 10
        assert "PSNR" in "".join(ElementTree.parse(path.with_suffix(".svg")).getroot().itertext())
