"""ONNX Runtime sessions with telemetry disabled. No other module may import `onnxruntime`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import TypeAlias

from recontrast.errors import translate_memory_errors
from recontrast.utils.resources import get_cpu_count
from recontrast.volume import FloatArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library loads

import onnxruntime

onnxruntime.disable_telemetry_events()  # for Windows builds, and if the library was already imported

Session: TypeAlias = onnxruntime.InferenceSession  # noqa: UP040  # a `type` statement would not be callable


def open_session(content: bytes) -> Session:
    """Load the ONNX model in `content` on CUDA if available, otherwise on the CPU. Never use a remote provider."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures are raised, and reported once by the caller
    options.enable_mem_pattern = False  # input shapes vary, so a memory pattern would never be reused
    options.enable_mem_reuse = False  # reuse retains an activation until another of the same shape is needed
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning would starve other threads
    if (cpu_count := get_cpu_count()) != os.cpu_count():
        options.intra_op_num_threads = cpu_count  # the default is one thread per core, regardless of the job's limits
    create_session = partial(Session, content, options, enable_fallback=False)  # the fallback prints to stdout
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        with contextlib.suppress(RuntimeError):  # no GPU or no driver, as on a cluster's login node
            # TF32 would cause discontinuities at tile boundaries.
            return create_session(providers=[("CUDAExecutionProvider", {"use_tf32": 0}), "CPUExecutionProvider"])
    return create_session(providers=["CPUExecutionProvider"])


@cache
def open_bundled_session(file_name: str) -> Session:
    """Load the network `file_name` from the package's data, once for each process."""
    return open_session((files("recontrast") / "data" / file_name).read_bytes())


def run_session(session: Session, output_names: Sequence[str], inputs: Mapping[str, FloatArray]) -> list[FloatArray]:
    """Compute `output_names` from `inputs`, then shrink the memory arena. May raise `OutOfMemoryError`."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with translate_memory_errors():
        return session.run(list(output_names), inputs, options)
