"""Exception types for errors that the user can fix. Each message names the cause and, if there is one, the remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

DEFAULT_MEMORY_REMEDY = "close other programs, or crop the scan"

# ONNX Runtime, torch's CPU allocator and ITK raise no dedicated type, so only the message identifies the failure.
_ALLOCATION_FAILURE_PATTERN = re.compile(
    r"bad.alloc|(failed to|can't) allocate|out of memory|not enough memory", re.IGNORECASE
)


class RecontrastError(Exception):
    """A scan, model, cohort or output path is invalid."""


class UsageError(RecontrastError):
    """The arguments are invalid, regardless of the contents of the input files."""


class OutOfMemoryError(RecontrastError, MemoryError):
    """A memory allocation failed."""


@contextmanager
def translate_memory_errors(remedy: str = DEFAULT_MEMORY_REMEDY) -> Iterator[None]:
    """Re-raise `MemoryError` and the allocation failures of ONNX Runtime, torch and ITK as `OutOfMemoryError`.

    The message is "out of memory; `remedy`". If contexts are nested, the innermost `remedy` is reported.
    """
    try:
        yield
    except (RecontrastError, OSError):  # their messages contain paths, which could match the pattern
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _ALLOCATION_FAILURE_PATTERN.search(str(error)):
            raise OutOfMemoryError(f"out of memory; {remedy}") from error
        raise


def summarize_error(error: BaseException) -> str:
    """Return a one-line summary of a third-party `error`, for inclusion in a `RecontrastError` message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def format_error(error: Exception) -> str:
    """Format `error` as one line for the user. An untranslated `MemoryError` gets the default remedy."""
    if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
        return f"out of memory; {DEFAULT_MEMORY_REMEDY}"
    return " ".join(str(error).splitlines())
