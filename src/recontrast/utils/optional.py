"""Detection of optional dependencies (extras)."""

from importlib.util import find_spec

from recontrast.errors import RecontrastError

_MODULES_BY_EXTRA = {
    "train": "torch lightning_fabric onnx onnxscript tensorboard safetensors huggingface_hub",
    "clinical": "SimpleITK dcm2niix pydicom",
    "cluster": "distributed",
}


def is_extra_installed(extra: str) -> bool:
    """Return whether all modules of `extra` can be found, without importing them."""
    return all(map(find_spec, _MODULES_BY_EXTRA[extra].split()))


def format_install_hint(extra: str) -> str:
    """Return a message fragment that names `extra` and the command that installs it."""
    return f'the `{extra}` extra; in your clone of recontrast, run: pip install ".[{extra}]"'


def require_extra(extra: str, purpose: str) -> None:
    """Raise `RecontrastError` with the install command if `extra`, which `purpose` requires, is missing."""
    if not is_extra_installed(extra):
        raise RecontrastError(f"{purpose} needs {format_install_hint(extra)}")
