"""Tests that the documented examples run and the documented scores match the bundled model."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY_ROOT, write_nifti
from PIL import Image

import recontrast
from recontrast import training
from recontrast.contrast import join_labels

PAGE_GROUPS = [("synthesis", "scores", "provenance", "api"), ("cohorts", "validation"), ("cosine-haar",)]


@pytest.fixture
def example_files(scans, tmp_path, monkeypatch):
    """Create the files that the examples refer to in the working directory."""
    monkeypatch.chdir(tmp_path)
    t1 = scans["t1"]
    files = {"p01_t1": t1.data, "p01_t2": scans["t2"].data, "head": t1.data, "brain_mask": t1.data}
    files |= {"p01_seg": (t1.data > 230) * 2.0, "patients/a_t1": t1.data, "patients/a_t2": scans["t2"].data}
    for name, data in files.items():
        write_nifti(tmp_path / f"{name}.nii.gz", data, t1.affine)
    Image.fromarray(t1.data[:, :, 45].astype("uint8")).save("cover.png")
    (tmp_path / "note.txt").write_text("a note")
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "FLAIR", "1": "T1"}}')


def extract_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [arguments[1:] for arguments in lines if arguments[0] == "recontrast"]


@pytest.mark.usefixtures("example_files")
def test_readme_and_training_commands_succeed(run_cli, model, monkeypatch):
    """Training is stubbed to validate only its options and recipe, since a run takes hours."""

    def make_training_stub(name, content):
        def validate_options(cohort, output, seeds=None, **keywords):
            training.Options(**keywords).resolve_recipe(None)
            (path := Path(output, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            return path

        return validate_options

    monkeypatch.setattr(training, "train", make_training_stub("model.onnx", model.path.read_bytes()))
    monkeypatch.setattr(training, "ablate", make_training_stub("ablation.md", b""))
    shutil.copytree(REPOSITORY_ROOT / "tools", "tools")
    Path("mine.toml").write_text(run_cli("recipe", "dual-cyclegan").stdout, encoding="utf-8")
    pages = (REPOSITORY_ROOT / "docs" / f"{name}.md" for name in ("training", "method", "results"))
    training_commands = [
        arguments for page in pages for arguments in extract_commands(page) if arguments[0] in ("train", "ablate")
    ]
    for arguments in (*extract_commands(REPOSITORY_ROOT / "README.md"), *training_commands):
        result = run_cli(*arguments)
        assert result.exit_code == 0, (arguments, result.stderr)


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize("pages", PAGE_GROUPS, ids=lambda pages: pages[0])
@pytest.mark.parametrize("language", ["sh", "python"])
def test_documented_examples_succeed(run_cli, pages, language):
    text = "".join((REPOSITORY_ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8") for page in pages)
    blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        if language == "python":
            exec(block, {})
            continue
        for line in block.splitlines():
            result = run_cli(*shlex.split(line, comments=True)[1:])
            assert result.exit_code == 0, result.stderr


def test_api_page_lists_all_public_names():
    page = (REPOSITORY_ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = [*recontrast.__all__, *(f"training.{name}" for name in training.__all__)]
    assert [name for name in names if not re.search(rf"`{name}[`(]", page)] == []


def test_links_resolve_to_files_and_headings():
    for page in [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, path, anchor)


def test_results_page_matches_bundled_model_card(bundled_model):
    page = (REPOSITORY_ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    assert bundled_model.card.command in page
    for direction in bundled_model.card.scores:
        score_cells = f"{direction.brain_psnr:.2f} | {direction.brain_ssim:.3f} | {direction.lesion_contrast_kept:.2f}"
        assert f"| {join_labels(direction.sources)} | {direction.target.label} | {score_cells} |" in page
