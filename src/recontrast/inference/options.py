"""The options that single-subject and cohort synthesis have in common."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from recontrast.contrast import Contrast, parse_contrasts
from recontrast.errors import UsageError
from recontrast.preprocessing.checks import Check, parse_checks
from recontrast.typing import PathLike


@dataclass(frozen=True, kw_only=True)
class SynthesisOptions:
    """The validated arguments of `synthesize`. `test_time_augmentation` is its `best`, and `watermark` its `mark`."""

    to: list[Contrast]
    allow: frozenset[Check]
    reference: Contrast | None
    cache: Path | None
    memory_gb: float | None
    uncertainty: bool
    test_time_augmentation: bool
    watermark: bool
    key: str | None = field(repr=False)

    @classmethod
    def parse(
        cls,
        *,
        to: str | Iterable[Contrast | str] | None = None,
        allow: Iterable[Check | str] = (),
        reference: Contrast | str | None = None,
        cache: PathLike | None = None,
        memory_gb: float | None = None,
        uncertainty: bool = False,
        best: bool = False,
        mark: bool = True,
        key: str | None = None,
    ) -> Self:
        """Validate the arguments, which `synthesize` documents. Raise `UsageError` if one is invalid."""
        if memory_gb is not None and not 0 < memory_gb < math.inf:
            raise UsageError(f"memory_gb (--memory) must be positive and finite, got {memory_gb}")
        if key is not None and not (key and mark):
            raise UsageError("key (--key) must be non-empty, and cannot be combined with mark=False (--no-mark)")
        return cls(
            reference=Contrast.parse(reference) if reference else None,
            to=parse_contrasts(to),
            allow=parse_checks(allow),
            cache=Path(cache).expanduser() if cache else None,
            memory_gb=memory_gb,
            uncertainty=uncertainty,
            test_time_augmentation=best,
            watermark=mark,
            key=key,
        )

    def get_output_fingerprint(self) -> str:
        """Serialise the options that affect the output voxels. The result contains `key`, so store only its hash."""
        flags = [self.uncertainty, self.test_time_augmentation, self.watermark]
        return repr([sorted(map(str, self.allow)), str(self.reference or ""), *flags, self.key])
