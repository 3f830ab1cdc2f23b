"""Which HEFs are measured again, interleaved, before a winner is named."""

from __future__ import annotations

from autotune.study.ranking import RankedTrial
from autotune.study.speed import RUNS
from autotune.study.state import Measurement

FINALISTS = 4
_CLOSE = 0.05  # of the leader's FPS


def _finals(own: list[Measurement]) -> list[int]:
    """The trial of each interleaved run since the last HEF arrived."""
    last_arrival = max((m.number for m in own if m.purpose == "first"), default=0)
    return [m.trial for m in own if m.purpose == "final" and m.number > last_arrival]


def _fps(row: RankedTrial) -> float:
    return row.fps or 0


def next_round(measured: list[RankedTrial], own: list[Measurement], drift: float) -> list[RankedTrial]:
    """Nobody, once the leader has won a whole and steady round. `drift` is the slowest pace over the fastest.

    Figures from different rounds do not compare, so a round takes in everyone from the one before, and
    everyone whom a slower device has put ahead of them.
    """
    able, finals = [row for row in measured if row.meets_goal], _finals(own)
    if not able:
        return []
    leader = max(able, key=_fps)
    earlier = [row for row in measured if row.result.trial in finals]
    last_round = finals[-RUNS * len(earlier) :]
    if leader in earlier and all(
        last_round.count(row.result.trial) == RUNS and row.speed and row.speed.is_steady for row in earlier
    ):
        return []

    def peak(row: RankedTrial) -> float:
        return max(fps for m in own if m.trial == row.result.trial for fps in m.fps)

    close = [row for row in able if peak(row) >= _fps(leader) * (1 - _CLOSE) * drift]
    to_beat = max((_fps(row) for row in earlier if row.meets_goal), default=_fps(leader))
    ahead = [row for row in able if _fps(row) >= to_beat]
    chosen = [*sorted(close, key=peak, reverse=True)[:FINALISTS], *earlier, *ahead]
    unique = list({row.result.trial: row for row in chosen}.values())
    return unique if len(unique) > 1 else []
