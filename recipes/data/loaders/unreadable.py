"""Keep count of files that cannot be read."""

import warnings
from collections.abc import Iterable

from recipes.support.data_options import option
from toolkit.errors import BadValue

# The fraction is judged on at least this many files, or on all if there are fewer.
_SAMPLE = 1000
_FEWEST = 50  # a smaller set is judged as one of this size, so that a file or two are let through


class UnreadableFiles:
    """Names each bad file once, and gives up when too many are bad."""

    def __init__(self, total: int, max_fraction: float) -> None:
        self.total, self.max_fraction = max(total, _FEWEST), max_fraction
        self._count = total
        self._tried = 0
        self._errors: set[str] = set()

    def record(self, tried: int, errors: Iterable[str]) -> None:
        self._tried += tried
        for error in errors:
            if error not in self._errors:
                self._errors.add(error)
                warnings.warn(f"skipped an image: {error}", stacklevel=1)
        judged = min(self.total, max(self._tried, _SAMPLE))
        if len(self._errors) > self.max_fraction * judged:
            raise BadValue(
                f"{len(self._errors):,} of {min(judged, self._count):,} images cannot be read, "
                f"more than {option('max_bad_share')} = {self.max_fraction:g}; for one, "
                f"{min(self._errors)}"
            )
