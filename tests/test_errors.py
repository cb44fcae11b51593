"""Translation of third-party allocation failures."""

import pytest

from recontrast.errors import OutOfMemoryError, RecontrastError, format_error, translate_memory_errors


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        Exception("[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : std::bad_alloc"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000000000 bytes"),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("itkImportImageContainer.hxx: Failed to allocate memory for image."),
    ],
)
def test_translate_memory_errors_reports_innermost_remedy(error):
    with pytest.raises(OutOfMemoryError) as raised, translate_memory_errors("outer"), translate_memory_errors("inner"):
        raise error
    assert format_error(raised.value) == "out of memory; inner"
    assert raised.value.__cause__ is error


@pytest.mark.parametrize(
    "error",
    [RuntimeError("shape mismatch"), RecontrastError("out of memory.nii: damaged"), OSError("bad_alloc.nii")],
)
def test_translate_memory_errors_propagates_other_errors(error):
    with pytest.raises(type(error)) as raised, translate_memory_errors():
        raise error
    assert raised.value is error
