"""The time source of timeouts, retries and leases."""

from typing import Protocol


class Clock(Protocol):
    """The part of the `time` module that tests replace."""

    def monotonic(self) -> float:
        """Return the current time in seconds."""

    def sleep(self, seconds: float, /) -> None:
        """Block the calling thread."""
