"""Removal of directory names, which may identify a patient, from messages that are written to shareable files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from recontrast.datasets.subject import Subject
from recontrast.io.location import IMAGE_EXTENSION_PATTERN

_UNKNOWN_PATH_PATTERN = re.compile(r"\S*[/\\].*", re.DOTALL)


def redact_directories(message: str, subject: Subject, other_paths: Iterable[Path] = ()) -> str:
    """Return `message` without directory names.

    The paths of the files of `subject`, and `other_paths`, are reduced to their file names. The message is truncated
    at any other path, because the end of a path that may contain spaces is unknown.
    """
    if subject.problem:
        message = message.replace(subject.problem, "its files cannot be used; `recontrast scan` shows the reason")
    locations = [*subject.files.values(), *subject.synthetic.values(), *(file.location for file in subject.unused)]
    replacements = {}
    for location in (*locations, *other_paths):
        path = location if isinstance(location, Path) else location.path
        is_file = os.path.isfile(path) or (not os.path.exists(path) and IMAGE_EXTENSION_PATTERN.search(path.name))
        replacements[str(path)] = path.name if is_file else "a directory"
    for path_text in sorted(replacements.keys() - {"."}, key=len, reverse=True):
        message = message.replace(path_text, replacements[path_text])
    return _UNKNOWN_PATH_PATTERN.sub("…", message)
