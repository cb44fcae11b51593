"""Type aliases shared across the package."""

import os

PathLike = str | os.PathLike[str]
