"""Write trained weights as an ONNX file, with a card in its metadata.

python tools/scan_networks/export.py {stripper,classifier} WEIGHTS.safetensors NETWORK.onnx
"""

import json
import sys
from importlib.resources import files
from pathlib import Path

import onnx
import torch
from networks import SLAB_SHAPE, ContrastClassifier, SkullStripper
from safetensors import safe_open
from safetensors.torch import load_file

STRIPPER_CARD = {
    "description": "Brain logits of a head at 2 mm: T1, T1c, T2 or FLAIR.",
    "labels": "Model-labelled: deepbet's mask of each person's T1, transferred to their other contrasts.",
}
CLASSIFIER_CARD = {
    "description": "Logits of the contrast, the anatomical view and ghosting, for slabs of four 2 mm slices.",
    "labels": "Contrasts are as the data sets name them. Wrong axes, ghosting and nearly all of `other` are simulated.",
}


def export_network(task_name: str, weights_path: Path, output_path: Path) -> None:
    is_stripper = task_name == "stripper"
    network = SkullStripper() if is_stripper else ContrastClassifier()
    network.load_state_dict(load_file(weights_path))
    sizes = {axis: 16 * torch.export.Dim(name, min=2) for axis, name in enumerate("xyz", start=2)}
    program = torch.onnx.export(
        network.eval(),
        (torch.rand(1 if is_stripper else 2, 1, *((32, 48, 64) if is_stripper else SLAB_SHAPE)),),
        input_names=["image"],
        output_names=["logits"] if is_stripper else ["contrast", "view", "ghosting"],
        dynamic_shapes=(sizes if is_stripper else {0: torch.export.Dim("slabs")},),
        opset_version=18,
    )
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with local paths
    with safe_open(weights_path, "pt") as weights:
        training = weights.metadata()
    terms = (files("recontrast") / "data" / "scan-network-terms.txt").read_text(encoding="utf-8")
    card = (STRIPPER_CARD if is_stripper else CLASSIFIER_CARD) | {"training": training, "terms": terms}
    onnx.helper.set_model_props(model, {"recontrast.card": json.dumps(card)})
    onnx.save(model, output_path)


if __name__ == "__main__":
    export_network(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
