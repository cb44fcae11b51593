"""Tests for BIDS output names."""

import re

from hypothesis import given
from hypothesis import strategies as st

from recontrast import Contrast
from recontrast.io.bids import make_output_stem


@given(st.sets(st.text("a1_-/. é", max_size=4) | st.text(), min_size=2, max_size=20))
def test_make_output_stem_is_unique_and_valid_bids(subjects):
    stems = {make_output_stem(subject, Contrast.T2) for subject in subjects}
    assert len(stems) == len(subjects)
    assert all(re.fullmatch(r"sub-[A-Za-z0-9]+_desc-synth_T2w", stem) for stem in stems)
