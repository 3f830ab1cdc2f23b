"""What the device should do next: measure each new HEF, then the finalists, and check the winner."""

import statistics
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from autotune.builder.stages.stage import StageProgress
from autotune.errors import AutotuneError
from autotune.findings import Finding, Notify
from autotune.hailo.device.faults import DeviceError
from autotune.hailo.device.meter import Meter, Reading, connect
from autotune.search.profiling import CONTENDERS, Exporter, Profiler
from autotune.search.results.goal import CHANGED_PACE, RUNS, measure_frame, speeds
from autotune.search.results.ranking import RankedTrial, rank
from autotune.search.study.spec import Measurement, Purpose
from autotune.search.study.store import Store
from autotune.search.study.trial import TrialResult
from autotune.search.winner_check import WinnerCheck
from autotune.search.work import Work

_MOST_ROUNDS = 6  # enough to settle after two changes of speed
_DRIFT = 0.03
_REFERENCE_EVERY = 4  # measurements
_LONGEST_BACK_OFF = 40.0
_START_UP = 3  # seconds that hailortcli needs around a run
_SAMPLE_SECONDS = 0.2  # a guess, for sending a sample to the chip and scoring its outputs
_HITS_SOME_HEFS = ("desc_page_size",)  # faults of the set-up under which other HEFs still run
PATIENCE = 30.0  # seconds for which a finished search waits for its device
T = TypeVar("T")
FINALISTS = 4
_CLOSE = 0.05  # of the leader's FPS


class DeviceAgenda:
    def __init__(self, store: Store, notify: Notify, export: Exporter, meter: Meter | None = None) -> None:
        self._store, self._study, self._notify, self._meter = store, store.study, notify, meter
        self.fault: AutotuneError | None = None  # that made it give up
        self._stop_measuring, self._stop_checking = threading.Event(), threading.Event()
        self._winner = WinnerCheck(store, notify, self._stop_checking)
        self._profiler = Profiler(store, export, self._stop_measuring)
        self._has_search_ended = False
        self._back_off, self._not_before, self._complaint = 0.0, 0.0, ""
        self._failing_since: float | None = None
        self._pace: list[float] = []  # seconds that one run took
        self._first_number = len(self._study.measurements)  # of this run
        self._intact: dict[tuple[str, ...], bool] = {}
        self._blocked: set[int] = set()  # trials that met one of _HITS_SOME_HEFS
        self._round: list[TrialResult] = []  # the runs that are left of a final round
        self._rounds = 0
        self._idle_at: object = None  # the state in which nothing was due

    @property
    def is_waiting(self) -> bool:
        """Whether it will try again after a fault."""
        return self.fault is None and self._not_before > 0

    def stop(self, *, checks_too: bool) -> None:
        """When only the time is up, the winner is still checked: one that never was may be wrong."""
        self._stop_measuring.set()
        if checks_too:
            self._stop_checking.set()

    def next_work(self, *, has_search_ended: bool) -> Work[Any] | None:
        if has_search_ended and not self._has_search_ended:
            self._not_before = 0
            self._winner.try_again()
        self._has_search_ended, state = has_search_ended, (self._store.changes, has_search_ended)
        if self.fault or time.monotonic() < self._not_before or state == self._idle_at:
            return None
        self._not_before = 0
        work = self._due_on(self._meter) if self._meter else self._connect()
        self._idle_at = None if work else state
        return work

    def _due_on(self, meter: Meter) -> Work[Any] | None:
        own, may_measure = self._own(meter), not self._stop_measuring.is_set()
        if may_measure and self._round:
            return self._measure(meter, self._round.pop(0), "final")
        if may_measure and (due := self._due(own)):
            reference = (
                self._reference(meter, own) if len(_since_reference(own)) >= _REFERENCE_EVERY else None
            )
            return reference or self._measure(meter, due[0], "first")
        # Each leader is compared at once, so that the search can still repair it.
        check = self._winner.due(meter, may_score=False)
        if self._has_search_ended and not check:
            if may_measure and (final := self._final_round(meter, own)):
                return final
            check = self._winner.due(meter, may_score=True)
        work: Work[Any] | None = check
        if may_measure and not check:
            work = self._profiler.due(meter, has_search_ended=self._has_search_ended)
        return work and self._guarded(work)

    def _final_round(self, meter: Meter, own: list[Measurement]) -> Work[Any] | None:
        # The ranking follows the setup that was measured last, so a return to an earlier one must measure.
        has_returned = bool(own) and own[-1] is not self._study.measurements[-1]
        if (has_returned or _since_reference(own)) and (reference := self._reference(meter, own)):
            return reference
        finalists = [row.result for row in self._finalists(own)] if self._rounds < _MOST_ROUNDS else []
        if not finalists:
            return None
        if self._rounds:
            self._warn(f"Device {meter.host} changed speed in the final round. Check its cooling.")
        self._rounds, self._round = self._rounds + 1, [*finalists, *reversed(finalists), *finalists]
        return self._measure(meter, self._round.pop(0), "final")

    def _connect(self) -> Work[Meter]:
        spec, device = self._study.spec, self._study.settings.device

        def finish(done: Future[Meter]) -> None:
            self._meter = done.result()

        run = partial(connect, device, spec.arch, spec.compiler_version, self._stop_checking)
        return self._guarded(Work("connect", "", run, finish, StageProgress()))

    def _reference(self, meter: Meter, own: list[Measurement]) -> Work[Reading] | None:
        """Measure the first HEF again. If its speed has moved, what came since is in doubt."""
        readings = self._reference_readings(own)
        return self._measure(meter, self._study.trials[readings[-1].trial], "reference") if readings else None

    def _invalidated(self, meter: Meter, fps: list[float]) -> list[int]:
        own = self._own(meter)
        before = self._reference_readings(own)[-1]
        change = statistics.median(fps) / statistics.median(before.fps) - 1
        if abs(change) <= max(_DRIFT, max(before.fps) / min(before.fps) - 1):
            return []
        self._warn(
            f"Device {meter.host}: the reference HEF drifted by {change:+.0%}. Check its cooling; "
            "recent measurements are flagged and repeated."
        )
        return [m.number for m in own if m.purpose == "first" and m.number >= before.number]

    def _measure(self, meter: Meter, result: TrialResult, purpose: Purpose) -> Work[Reading]:
        measurement = new_measurement(meter, len(self._study.measurements), result.trial, purpose)
        is_first, runs = purpose == "first", 1 if purpose == "final" else RUNS

        def finish(done: Future[Reading]) -> None:
            try:
                reading = done.result()
            except DeviceError as error:
                if is_first and error.fault.name in _HITS_SOME_HEFS and result.trial not in self._blocked:
                    self._blocked.add(result.trial)
                    return
                if error.fault.blame != "hef":
                    raise
                measurement.rejection = str(error)
            else:
                measurement.fps, measurement.extras = reading.fps, reading.extras
                measurement.disturbances = reading.disturbances
                measurement.invalidates = (
                    self._invalidated(meter, reading.fps) if purpose == "reference" else []
                )
                # Latency, power and temperature take about as long again.
                self._pace.append((time.time() - measurement.time) / (2 * runs if is_first else runs))
            if self._study.trials[result.trial].hef_hashes == result.hef_hashes:  # or it was built again
                self._store.add_measurement(measurement)
            if is_first:
                self._announce(measurement, result)

        run = partial(
            measure_frame, meter, self._study.files, result, self._stop_measuring, runs=runs, extras=is_first
        )
        return self._guarded(Work("measure", result.trial, run, finish, StageProgress(stage="measure")))

    def _announce(self, measurement: Measurement, result: TrialResult) -> None:
        self._rounds = 0
        if measurement.fps:
            how = "computed from its parts, each measured" if result.parts else "measured"
            fps = statistics.median(measurement.fps)
            self._notify(Finding("note", f"Trial {result.trial}: {fps:.1f} FPS {how} on {measurement.host}"))
        else:
            self._warn(f"Trial {result.trial}: {measurement.rejection}")

    def _guarded(self, work: Work[T]) -> Work[T]:
        """A device's fault ends no search: it is waited out, or `autotune measure` makes up for it."""

        def finish(done: Future[T]) -> None:
            try:
                work.finish(done)
            except DeviceError as error:
                if not (self._stop_measuring if work.kind == "measure" else self._stop_checking).is_set():
                    self._wait_out(error)
            except AutotuneError as error:
                self.fault = error
            else:
                if work.kind != "connect":
                    self._failing_since, self._back_off, self._complaint = None, 0, ""
                if work.kind == "check":  # the next contender may need a round of its own
                    self._rounds = 0

        return replace(work, finish=finish)

    def _wait_out(self, error: DeviceError) -> None:
        longest, self._meter, self._round = _LONGEST_BACK_OFF, None, []
        if self._has_search_ended:
            longest, self._failing_since = PATIENCE / 3, self._failing_since or time.monotonic()
            if error.fault.blame == "setup" or time.monotonic() - self._failing_since >= PATIENCE:
                self.fault = error
                return
        if error.fault.name != self._complaint:
            self._warn(f"{error} No HEF is lost: measuring will be tried again.")
        self._complaint, self._back_off = error.fault.name, min(max(1.0, 2 * self._back_off), longest)
        self._not_before = time.monotonic() + self._back_off

    def seconds_to_finish(self) -> float:
        """For the last HEF, the finalists, the winner's score on the chip and the contenders' profiles."""
        run = statistics.median(self._pace) if self._pace else self._study.settings.device.seconds + _START_UP
        scoring = self._study.spec.held_out_count * _SAMPLE_SECONDS if self._study.chip_checks else 0
        return run * RUNS * (2 + FINALISTS + 2 * CONTENDERS) + scoring

    def _own(self, meter: Meter) -> list[Measurement]:
        return [m for m in self._study.measurements if m.setup == (meter.identity, meter.batch_size)]

    def _has_hef(self, result: TrialResult) -> bool:
        """Each HEF is checked once, since this is asked after every change."""
        key = (*result.hefs, *result.hef_hashes)
        if key not in self._intact:
            self._intact[key] = result.has_intact_hef(self._study.files)
            if result.hef and not self._intact[key]:
                self._warn(
                    f"The HEF of trial {result.trial} is lost or damaged. `autotune resume` builds it again."
                )
        return self._intact[key]

    def _due(self, own: list[Measurement]) -> list[TrialResult]:
        """The most urgent first: HEFs without a speed, and among those the most promising."""
        known = speeds(own)

        def is_due(trial: int) -> bool:
            if trial not in known:
                return True
            if known[trial].rejection:  # in an earlier run: the device may have been fixed since
                return known[trial].latest.number < self._first_number
            # A measurement that drift or throttling invalidated is repeated once.
            attempts = sum(m.trial == trial and m.purpose == "first" for m in own)
            return bool(set(known[trial].disturbances) - {CHANGED_PACE}) and attempts == 1

        built = [result for result in self._study.trials.values() if result.status == "ok"]
        due = [result for result in built if is_due(result.trial) and self._has_hef(result)]
        return sorted(
            due, key=lambda r: (r.trial in self._blocked, r.trial in known, -(r.estimated_fps or 0))
        )

    def _reference_readings(self, own: list[Measurement]) -> list[Measurement]:
        ran = [m for m in own if m.fps]
        first = next((m for m in ran if self._has_hef(self._study.trials[m.trial])), None)
        if first is None:
            return []
        return [first, *(m for m in ran if m.purpose == "reference" and m.trial == first.trial)]

    def _finalists(self, own: list[Measurement]) -> list[RankedTrial]:
        if not self._study.spec.goal.wants_speed or not own:
            return []
        rows = rank(self._study).rows
        measured = [row for row in rows if row.speed and self._has_hef(row.result)]
        references = [statistics.median(m.fps) for m in self._reference_readings(own)] or [1.0]
        return next_round(measured, own, min(references) / max(references))

    def _warn(self, message: str) -> None:
        self._notify(Finding("warning", message))


def new_measurement(meter: Meter, number: int, trial: int, purpose: Purpose) -> Measurement:
    return Measurement(
        number=number,
        trial=trial,
        time=time.time(),
        purpose=purpose,
        host=meter.host,
        device=meter.identity,
        chip=meter.arch,
        runtime=meter.runtime,
        batch_size=meter.batch_size,
    )


def _since_reference(own: list[Measurement]) -> list[Measurement]:
    """The very first measurement counts as a reference."""
    ran = [m for m in own if m.purpose == "reference" or (m.fps and m.purpose == "first")]
    last = max((at for at, m in enumerate(ran) if m.purpose == "reference"), default=0)
    return ran[last + 1 :]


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
