"""Tests for the classification of MR sequences."""

import pytest

from recontrast.datasets.sequences import classify_sequence
from recontrast.io.dicom.parameters import SequenceParameters, parse_contrast_agent


@pytest.mark.parametrize(
    ("sequence", "contrast", "is_open"),
    [
        (SequenceParameters("t2_space_dark-fluid", 5000, 390, 1800), "flair", False),
        (SequenceParameters("T2 FLAIR", 9000, 120), "flair", False),
        (SequenceParameters("", 9000, 120, 2500), "flair", False),
        (SequenceParameters("AX T1 FLAIR", 2200, 24, 800), "t1", False),
        (SequenceParameters("MPRAGE", 2300, 3, 900, frozenset({"GR", "IR"})), "t1", False),
        (SequenceParameters("sT1W_3D_TFE", 8, 3.7), "t1", False),
        (SequenceParameters("T1 post-op", 500, 10), "t1", False),
        (SequenceParameters("Ax T1 pre gd", 500, 10), "t1", True),
        (SequenceParameters("Ax T1+C", 500, 10), "t1c", False),
        (SequenceParameters("t1_mprage_KM"), "t1c", True),
        (SequenceParameters("T1", 500, 10, has_contrast_agent=True), "t1c", False),
        (SequenceParameters("T2 post", 4000, 100, has_contrast_agent=True), "t2", False),
        (SequenceParameters("T1 pre", 500, 10, has_contrast_agent=True), "t1", True),
        (SequenceParameters("T2", 500, 10), "t2", True),
        (SequenceParameters("pd+t2_tse", 3000, 14), None, False),
        (SequenceParameters("t2_fl2d", 800, 20, keywords=frozenset({"GR"})), None, False),
        (SequenceParameters("t2_tirm", 4000, 70, 160), None, False),
        (SequenceParameters("ep2d_diff", 4000, 90), None, False),
        (SequenceParameters("T2 C-spine", 4000, 90), None, False),
        (SequenceParameters("AX T1 W/O CONTRAST", 500, 10), "t1", True),
        (SequenceParameters("T1 造影", 500, 10), "t1", True),
        (SequenceParameters("PRE-OP AX T1 +C", 500, 10), "t1c", False),
        (SequenceParameters("post T1", 500, 10), "t1c", True),
        (SequenceParameters("T1", 500, 10, has_contrast_agent=None), "t1c", True),
        (SequenceParameters("", 400, 4.9, keywords=frozenset({"GR"})), "t1", True),
        (SequenceParameters("gre_field_mapping", 400, 4.9), None, False),
        (SequenceParameters("t1_mp2rage_INV1", 5000, 3, 700), None, False),
        (SequenceParameters("T1", keywords=frozenset({"REAL"})), None, False),
        (SequenceParameters("T1", modality="CT"), None, False),
        (SequenceParameters("3-Plane Loc", 5, 1.5), None, False),
    ],
)
def test_classify_sequence_by_description_and_timings(sequence, contrast, is_open):
    classification = classify_sequence(sequence)
    assert (classification.contrast, bool(classification.open_contrasts)) == (contrast, is_open)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, False),
        ({"ContrastBolusAgent": "N/A", "ContrastBolusVolume": 0}, False),
        ({"ContrastBolusAgent": "-"}, False),
        ({"ContrastBolusAgent": "15 ml Dotarem"}, True),
        ({"ContrastBolusIngredient": "GADOLINIUM"}, True),
        ({"ContrastBolusVolume": "12.5"}, True),
        ({"ContrastBolusAgent": "kein Gadovist"}, None),
    ],
)
def test_parse_contrast_agent_reads_contrast_bolus_module(attributes, expected):
    assert parse_contrast_agent(attributes) is expected
