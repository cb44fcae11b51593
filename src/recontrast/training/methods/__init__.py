"""The training methods that a recipe's `method` key selects. `base` defines their interface."""

from collections.abc import Callable

from recontrast.training.methods.base import MethodConfig, TrainingMethod
from recontrast.training.methods.cyclegan import DualCycleGanMethod
from recontrast.training.methods.supervised import SupervisedMethod

_METHOD_CLASSES: dict[str, Callable[[MethodConfig], TrainingMethod]] = {
    "supervised": SupervisedMethod,
    "dual-cyclegan": DualCycleGanMethod,
}


def build_method(config: MethodConfig) -> TrainingMethod:
    """Instantiate the method that `config.recipe.method` names."""
    return _METHOD_CLASSES[config.recipe.method](config)
