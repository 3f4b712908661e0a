"""The error that stands for a user's mistake rather than a bug."""

__all__ = ["InputError"]


class InputError(ValueError):
    """A file, value or setting cannot be used. The message names it and says what to do."""
