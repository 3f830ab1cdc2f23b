"""Tells a search for a partition that cannot succeed from one that is only slow."""

from __future__ import annotations

from dataclasses import dataclass

DEFAULT_STALL_SECONDS = 1800.0


@dataclass
class StallWatch:
    """Fires on a failure report that comes `limit` into a search in which every report was a failure.

    Counts and silence prove nothing: one good run failed 130 times in a row, another said nothing for
    48 minutes.
    """

    limit: float = DEFAULT_STALL_SECONDS
    since: float | None = None
    found_valid: bool = False
    fired_at: float | None = None

    def observe(self, signal: str, now: float | None) -> None:
        if signal == "valid":
            self.found_valid = True
        if now is None or self.found_valid or self.fired_at is not None:
            return
        # An iteration without a verdict may have been valid: some versions never say.
        if signal == "neutral" or self.since is None:
            self.since = now
        elif signal == "failing" and now - self.since >= self.limit:
            self.fired_at = now
