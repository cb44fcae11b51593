"""Conversion between PyTorch generators and ONNX model files."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from lightning_fabric import Fabric
from onnx import numpy_helper

from recontrast.contrast import Contrast
from recontrast.errors import RecontrastError, summarize_error
from recontrast.io.atomic import write_atomically
from recontrast.models.card import ModelCard
from recontrast.models.container import replace_card
from recontrast.models.model import INPUT_NAMES, OUTPUT_NAMES, Model
from recontrast.training.card_builder import ScoredDirection, score_subject, summarize_scores
from recontrast.training.data.cache import CachedSubject
from recontrast.training.distributed import all_gather
from recontrast.training.networks import Generator, build_generator
from recontrast.training.networks.base import GeneratorInputs
from recontrast.transforms.intensity import INTENSITY_STATISTICS_LENGTH
from recontrast.typing import PathLike
from recontrast.utils.progress import ProgressDisplay


def to_onnx(generator: Generator) -> onnx.ModelProto:
    """Export `generator` for batch size 1 and dynamic spatial sizes. Initializers keep their PyTorch names."""
    generator = copy.deepcopy(generator).cpu().eval().to(memory_format=torch.contiguous_format)
    stride = generator.architecture.stride
    example_inputs = GeneratorInputs(
        images=torch.ones(1, len(Contrast), 2 * stride, 3 * stride, 4 * stride),
        source_mask=torch.ones(1, len(Contrast)),
        intensity_statistics=torch.ones(1, len(Contrast), INTENSITY_STATISTICS_LENGTH),
        origin=torch.zeros(1, 3),
    )
    spatial_dimensions = {axis: stride * torch.export.Dim(name, min=2) for axis, name in enumerate("xyz", start=2)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter emits deprecation warnings about its own internals
        program = torch.onnx.export(
            generator,
            tuple(example_inputs),
            input_names=INPUT_NAMES,
            output_names=OUTPUT_NAMES if generator.architecture.heads else OUTPUT_NAMES[:1],
            dynamic_shapes=(spatial_dimensions, None, None, None),
            opset_version=18,
            optimize=False,  # constant folding would merge weights; ONNX Runtime optimises the graph on loading
            verbose=False,
        )
    assert program is not None
    model_proto: onnx.ModelProto = program.model_proto
    graph = model_proto.graph
    for message in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        message.ClearField("metadata_props")  # contains stack traces with local paths
    return model_proto


def serialize_model(model_proto: onnx.ModelProto, card: ModelCard) -> bytes:
    """Return the contents of a model file: `model_proto` with `card` and a checksum in its metadata."""
    return replace_card(model_proto.SerializeToString(), card)


def load_generator(path: PathLike | None = None) -> Generator:
    """Load the model file at `path`, by default the bundled model, as a PyTorch module in evaluation mode.

    The module returns a `GeneratorOutputs`, a named tuple whose first item is the synthetic images.
    """
    model = Model(path)
    generator = build_generator(model.card.architecture)
    initializers = {tensor.name: tensor for tensor in onnx.load(model.path, "protobuf", False).graph.initializer}
    try:
        weights = {name: torch.tensor(numpy_helper.to_array(initializers[name])) for name in generator.state_dict()}
        generator.load_state_dict(weights)
    except (KeyError, RuntimeError) as error:
        raise RecontrastError(
            f"{model.path}: the weights do not match the card's architecture ({summarize_error(error)})"
        ) from error
    return generator.eval()


def export_model(
    fabric: Fabric,
    generator: Generator,
    card: ModelCard,
    subjects: Sequence[CachedSubject],
    path: Path,
    display: ProgressDisplay,
    routes: str,
) -> None:
    """Export `generator`, score the exported model on `subjects`, and write it to `path` with the scores in `card`.

    `subjects` are sharded across the ranks, and rank 0 writes. `routes` selects the directions to score.
    """
    model_proto = to_onnx(generator)
    local_subjects = subjects[fabric.global_rank :: fabric.world_size]
    local_results: list[ScoredDirection] = []
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        display.track_progress("Scoring", len(local_subjects)) as advance_progress,
    ):
        unscored_path = Path(temporary_directory, path.name)
        unscored_path.write_bytes(serialize_model(model_proto, card))
        model = Model(unscored_path)
        for entry in local_subjects:
            local_results += score_subject(model, entry, routes)
            advance_progress()
    scores = summarize_scores(result for rank_results in all_gather(fabric, local_results) for result in rank_results)
    if fabric.is_global_zero:
        content = serialize_model(model_proto, card.model_copy(update={"scores": scores}))
        write_atomically({path: lambda temporary_path: temporary_path.write_bytes(content)}, overwrite=True)
    fabric.barrier()
