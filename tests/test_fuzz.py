"""Fuzz tests: parsers return the correct value for valid mutations, and raise only documented errors otherwise."""

import contextlib
import csv
import json
import re

import numpy as np
import pytest
from helpers import STORED_DIRECTORY
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from recontrast import RecontrastError, compare
from recontrast.cosine_haar.steganography.framing import HEADER_DIGITS, MessageFramer, count_body_digits
from recontrast.datasets.filenames import parse_filename, split_description
from recontrast.datasets.manifest import read_manifest
from recontrast.evaluation.score_table import ScoreTable
from recontrast.io.bids import make_bids_prefix
from recontrast.models.card import ModelCard
from recontrast.training.recipe import load_recipe

TOKENS = [
    *"_-.,;\"'\n\t\0#=[]{}|?~/\\0é",
    "t1",
    "ce",
    "gd",
    "pre",
    "seg",
    "sub-",
    ".nii",
    "inf",
    "nan",
    "1e999",
    "9" * 30,
]
FRAGMENTS = st.lists(st.sampled_from(TOKENS) | st.text(max_size=2), max_size=6).map("".join)
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), FRAGMENTS), min_size=1, max_size=3)
SUBJECT_IDS = st.from_regex(r"p[0-9]{2}[0-9é ,;\"'=]{0,6}[0-9]", fullmatch=True)
DELIMITERS = st.sampled_from(",;\t")


def read_stored_rows(name):
    return list(csv.reader((STORED_DIRECTORY / name).read_text(encoding="utf-8-sig").splitlines()))


def write_rows(path, rows, delimiter):
    with path.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)
    return path


def apply_edits(text, edits):
    for relative_position, length, fragment in edits:
        start = int(relative_position * len(text))
        text = text[:start] + fragment + text[start + length :]
    return text


@settings(max_examples=300)
@given(FRAGMENTS)
def test_parse_filename_returns_substring_of_any_name(name):
    assert parse_filename(name).subject in name
    assert split_description(name).subject in name
    assert make_bids_prefix(name).replace("-", "").replace("_", "").isalnum()


@pytest.mark.parametrize(
    ("name", "read_file"),
    [("cohort-1.csv", read_manifest), ("recipe-1-dual.toml", load_recipe), ("scores-1.csv", compare)],
)
@settings(max_examples=60)
@given(edits=EDITS)
def test_read_corrupted_file_raises_only_recontrast_error(tmp_path_factory, name, read_file, edits):
    text = (STORED_DIRECTORY / name).read_text(encoding="utf-8")
    if read_file is compare:
        text = "\n".join(line for line in text.splitlines() if ("psnr" in line and "brain" in line) or "method" in line)
    (path := tmp_path_factory.getbasetemp() / name).write_text(apply_edits(text, edits), encoding="utf-8")
    with contextlib.suppress(RecontrastError):
        assert read_file(path)


@settings(max_examples=200)
@given(edits=EDITS)
def test_corrupted_card_is_rejected_or_round_trips(model_with_heads, edits):
    with contextlib.suppress(ValidationError, json.JSONDecodeError):
        card = ModelCard.model_validate(json.loads(apply_edits(model_with_heads.card.model_dump_json(), edits)))
        assert ModelCard.model_validate_json(card.model_dump_json()) == card


@given(subject_id=SUBJECT_IDS, suffix=st.sampled_from([("T1w", "t1"), ("t1ce", "t1c"), ("T2_FLAIR", "flair")]))
def test_parse_filename_recovers_valid_subject_id(subject_id, suffix):
    alias, expected_kind = suffix
    assert parse_filename(f"{subject_id}_{alias}.nii.gz") == (subject_id, expected_kind)


@given(subject_id=SUBJECT_IDS, delimiter=DELIMITERS, column_order=st.permutations(range(9)))
def test_read_manifest_accepts_valid_mutations(tmp_path_factory, subject_id, delimiter, column_order):
    rows = read_stored_rows("cohort-1.csv")
    rows[1][0] = subject_id
    directory = tmp_path_factory.getbasetemp()
    path = write_rows(directory / "manifest.csv", [[row[index] for index in column_order] for row in rows], delimiter)
    [subject] = read_manifest(path)
    assert subject.id == subject_id
    assert subject.files == {kind: directory / "cohort" / f"007_{kind}.nii" for kind in ("t1", "t2", "seg")}


@given(subject_id=SUBJECT_IDS, value=st.floats(0, 100), delimiter=DELIMITERS, decimal_separator=st.sampled_from(".,"))
def test_read_score_table_accepts_valid_mutations(tmp_path_factory, subject_id, value, delimiter, decimal_separator):
    header, row = read_stored_rows("scores-1.csv")[:2]
    row[header.index("subject")] = subject_id
    row[header.index("value")] = repr(value).replace(".", decimal_separator)
    path = write_rows(tmp_path_factory.getbasetemp() / "scores.csv", [header, row], delimiter)
    assert list(ScoreTable.read(path).values.values()) == [{subject_id: value}]


@given(step_count=st.integers(1, 10**9), learning_rate=st.floats(1e-9, 1))
def test_load_recipe_accepts_valid_mutations(tmp_path_factory, step_count, learning_rate):
    stored_path = STORED_DIRECTORY / "recipe-1-dual.toml"
    text = re.sub(r"(?m)^steps = \S+", f"steps = {step_count}", stored_path.read_text(encoding="utf-8"))
    path = tmp_path_factory.getbasetemp() / "recipe.toml"
    path.write_text(re.sub(r"(?m)^adam_rate = \S+", f"adam_rate = {learning_rate!r}", text), encoding="utf-8")
    expected = load_recipe(stored_path).to_dict()
    expected["steps"] = step_count
    expected["optimiser"]["adam_rate"] = learning_rate
    assert load_recipe(path).to_dict() == expected


@given(command=FRAGMENTS, step_count=st.integers(0, 10**9))
def test_model_card_accepts_valid_mutations(model_with_heads, command, step_count):
    expected = json.loads(model_with_heads.card.model_dump_json()) | {"command": command, "steps": step_count}
    assert json.loads(ModelCard.model_validate(expected).model_dump_json()) == expected


@settings(max_examples=10)
@given(message=st.binary(max_size=200))
def test_message_framer_round_trips_valid_message(message):
    framer = MessageFramer("key")
    assert framer.read_header(framer.header(len(message))) == len(message)
    assert framer.read_body(framer.body(message), len(message)) == message


def test_message_framer_rejects_random_digits():
    framer = MessageFramer("key")
    rng = np.random.default_rng(0)
    for length in range(200):
        assert framer.read_header(rng.integers(3, size=HEADER_DIGITS, dtype=np.int8)) is None
        assert framer.read_body(rng.integers(3, size=count_body_digits(length), dtype=np.int8), length) is None
