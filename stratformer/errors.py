"""The error that stands for a user's mistake rather than a bug."""

from collections.abc import Sequence


class InputError(ValueError):
    """A file, value or setting cannot be used. The message names it and says what to do."""


def some_of(names: Sequence[object], most: int = 3) -> str:
    """The first few, for a message."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")
