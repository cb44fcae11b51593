"""Generator training. This is the only subpackage that imports torch, and it requires the `train` extra."""

from recontrast.utils import optional

optional.require_extra("train", "training")

from recontrast.training.ablation import ablate  # noqa: E402
from recontrast.training.export import load_generator  # noqa: E402
from recontrast.training.options import Options  # noqa: E402
from recontrast.training.run import train  # noqa: E402

__all__ = ["Options", "ablate", "load_generator", "train"]
