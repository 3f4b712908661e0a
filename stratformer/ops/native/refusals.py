"""The answer of a check that says no."""

from typing import NamedTuple


class Refusal(NamedTuple):
    """Why something cannot run. There is a remedy when, with it, this machine would be faster."""

    reason: str
    remedy: str | None = None

    def __str__(self) -> str:
        return self.reason if self.remedy is None else f"{self.reason}. Remedy: {self.remedy}"
