"""Replacement of a model file's card without the `onnx` package."""

import onnx
from helpers import STORED_DIRECTORY

from recontrast import Model
from recontrast.models.container import replace_card


def test_replace_card_changes_only_metadata(tmp_path):
    model = Model(STORED_DIRECTORY / "model-2.onnx")
    card = model.card.model_copy(update={"command": "é" * 20_000})
    (path := tmp_path / "model.onnx").write_bytes(replace_card(model.path.read_bytes(), card))
    assert Model(path).card == card
    onnx.checker.check_model(path)
    actual = onnx.load(path)
    expected = onnx.load(model.path)
    assert [entry.key for entry in actual.metadata_props] == ["recontrast.card", "recontrast.sha256"]
    for model_proto in (actual, expected):
        model_proto.ClearField("metadata_props")
    assert actual == expected
