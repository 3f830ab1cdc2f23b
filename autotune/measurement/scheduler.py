"""Measuring a study's HEFs fairly on one device, beside the search or after it."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable

from autotune.device.faults import DeviceError
from autotune.device.meter import Meter, connect
from autotune.errors import AutotuneError
from autotune.findings import Finding, Notify
from autotune.measurement.final_round import FINALISTS, next_round
from autotune.measurement.frame import measure_frame
from autotune.measurement.winner_check import WinnerCheck
from autotune.stages.stage import Interrupted
from autotune.study.ranking import RankedTrial, rank
from autotune.study.speed import CHANGED_PACE, RUNS, speeds
from autotune.study.state import Measurement, Purpose
from autotune.study.store import Store
from autotune.study.trial import TrialResult

_MOST_ROUNDS = 6  # enough to settle after two changes of speed
_DRIFT = 0.03
_REFERENCE_EVERY = 4  # measurements
_LONGEST_BACK_OFF = 40.0
_START_UP = 3  # seconds that hailortcli needs around a run
_SAMPLE_SECONDS = 0.2  # a guess, for sending a sample to the chip and scoring its outputs
_HITS_SOME_HEFS = ("desc_page_size",)  # faults of the set-up under which other HEFs still run


class MeasurementScheduler:
    def __init__(self, store: Store, notify: Notify, meter: Meter | None = None) -> None:
        self._store, self._study, self._notify, self._meter = store, store.study, notify, meter
        self._back_off, self._complaint = 0.0, ""
        self._pace: list[float] = []  # seconds that one run took
        self._first_number = len(self._study.measurements)  # of this run
        self._intact: dict[tuple[str | None, str | None], bool] = {}
        self._blocked: set[int] = set()  # trials that met one of _HITS_SOME_HEFS
        self._winner = WinnerCheck(store, notify)
        self.current: tuple[int, float] | None = None  # the trial on the device, and since when

    def seconds_to_finish(self) -> float:
        """For the last HEF, the finalists, and the winner's score on the chip."""
        run = statistics.median(self._pace) if self._pace else self._study.settings.device.seconds + _START_UP
        scoring = self._study.spec.held_out_count * _SAMPLE_SECONDS if self._study.chip_checks else 0
        return run * RUNS * (2 + FINALISTS) + scoring

    def follow(
        self,
        stop: threading.Event,
        search_ended: threading.Event,
        patience: float,
        *,
        only_check: bool = False,
    ) -> AutotuneError | None:
        """Measure each HEF as it appears, then the finalists. Returns any fault that ended this early.

        Each leader is compared with the emulator at once, so that the search can still repair it.
        """
        failing_since = None
        self._winner.try_again()
        while not stop.is_set():
            ended = search_ended.is_set()
            try:
                if only_check:
                    if not self._check_winner(stop, may_score=True):
                        break
                elif not (self._measure_next(stop) or self._check_winner(stop, may_score=False)):
                    if ended:
                        self._measure_finalists(stop)
                        if not self._check_winner(stop, may_score=True):
                            break
                    search_ended.wait(0.2)
            except Interrupted:
                break
            except DeviceError as error:
                if stop.is_set():
                    break
                if not ended:
                    self._wait_out(error, search_ended, _LONGEST_BACK_OFF)
                    continue
                failing_since = failing_since or time.monotonic()
                if error.fault.blame == "setup" or time.monotonic() - failing_since >= patience:
                    return error
                self._wait_out(error, stop, patience / 3)
            else:
                failing_since, self._back_off = None, 0
        return None

    def _warn(self, message: str) -> None:
        self._notify(Finding("warning", message))

    def _wait_out(self, error: DeviceError, wake: threading.Event, longest: float) -> None:
        if error.fault.name != self._complaint:
            self._warn(f"{error} No HEF is lost: measuring will be tried again.")
        self._complaint, self._meter = error.fault.name, None
        self._back_off = min(max(1.0, 2 * self._back_off), longest)
        wake.wait(self._back_off)

    def _connected(self, stop: threading.Event) -> Meter:
        if self._meter is None:
            spec = self._study.spec
            self._meter = connect(self._study.settings.device, spec.arch, spec.compiler_version, stop)
        return self._meter

    def _own(self, meter: Meter) -> list[Measurement]:
        return [m for m in self._study.measurements if m.setup == (meter.identity, meter.settings.batch_size)]

    def _has_hef(self, result: TrialResult) -> bool:
        """Each HEF is checked once, since this is asked several times a second."""
        key = ("+".join(result.hefs), result.hef_sha256)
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

        with self._store.lock:
            built = [result for result in self._study.trials.values() if result.status == "ok"]
        due = [result for result in built if is_due(result.trial) and self._has_hef(result)]
        return sorted(
            due, key=lambda r: (r.trial in self._blocked, r.trial in known, -(r.estimated_fps or 0))
        )

    def _measure_next(self, stop: threading.Event) -> bool:
        meter = self._connected(stop)
        own = self._own(meter)
        due = self._due(own)
        if not due:
            return False
        if len(_since_reference(own)) >= _REFERENCE_EVERY:
            self._check_reference(meter, stop)
        try:
            self._measure(meter, due[0], "first", stop)
        except DeviceError as error:
            if error.fault.name not in _HITS_SOME_HEFS or due[0].trial in self._blocked:
                raise
            self._blocked.add(due[0].trial)
        return True

    def _check_winner(self, stop: threading.Event, *, may_score: bool) -> bool:
        meter = self._connected(stop)
        if not (due := self._winner.due(meter, may_score=may_score)):
            return False
        self.current = (due[0].trial, time.time())
        try:
            self._winner.check(meter, due[0], stop, score=due[1])
        finally:
            self.current = None
        return True

    def _check_reference(self, meter: Meter, stop: threading.Event) -> None:
        """Measure the first HEF again. If its speed has moved, what came since is in doubt."""
        own = self._own(meter)
        readings = self._reference_readings(own)
        if not readings:
            return
        before = readings[-1]

        def invalidated(fps: list[float]) -> list[int]:
            change = statistics.median(fps) / statistics.median(before.fps) - 1
            if abs(change) <= max(_DRIFT, max(before.fps) / min(before.fps) - 1):
                return []
            self._warn(
                f"Device {meter.host}: the reference HEF drifted by {change:+.0%}. Check its cooling; "
                "recent measurements are flagged and repeated."
            )
            return [m.number for m in own if m.purpose == "first" and m.number >= before.number]

        self._measure(meter, self._study.trials[before.trial], "reference", stop, invalidated)

    def _reference_readings(self, own: list[Measurement]) -> list[Measurement]:
        ran = [m for m in own if m.fps]
        first = next((m for m in ran if self._has_hef(self._study.trials[m.trial])), None)
        if first is None:
            return []
        return [first, *(m for m in ran if m.purpose == "reference" and m.trial == first.trial)]

    def _measure_finalists(self, stop: threading.Event) -> None:
        meter = self._connected(stop)
        own = self._own(meter)
        # The ranking follows the setup that was measured last, so a return to an earlier one must measure.
        has_returned = bool(own) and own[-1] is not self._study.measurements[-1]
        if has_returned or _since_reference(own):
            self._check_reference(meter, stop)
            while self._measure_next(stop):
                pass
        for done in range(_MOST_ROUNDS):
            finalists = self._finalists(self._own(meter))
            if not finalists:
                return
            if done:
                self._warn(f"Device {meter.host} changed speed in the final round. Check its cooling.")
            for row in [*finalists, *reversed(finalists), *finalists]:
                self._measure(meter, row.result, "final", stop)

    def _finalists(self, own: list[Measurement]) -> list[RankedTrial]:
        if self._study.spec.goal.maximize != "fps" or not own:
            return []
        with self._store.lock:
            rows = rank(self._study).rows
        measured = [row for row in rows if row.speed and self._has_hef(row.result)]
        references = [statistics.median(m.fps) for m in self._reference_readings(own)] or [1.0]
        return next_round(measured, own, min(references) / max(references))

    def _measure(
        self,
        meter: Meter,
        result: TrialResult,
        purpose: Purpose,
        stop: threading.Event,
        invalidated: Callable[[list[float]], list[int]] = lambda fps: [],
    ) -> None:
        measurement = new_measurement(meter, len(self._study.measurements), result.trial, purpose)
        is_first = purpose == "first"
        runs = 1 if purpose == "final" else RUNS
        self.current = (result.trial, measurement.time)
        try:
            reading = measure_frame(meter, self._study.files, result, stop, runs=runs, extras=is_first)
            measurement.fps, measurement.extras = reading.fps, reading.extras
            measurement.disturbances, measurement.invalidates = reading.disturbances, invalidated(reading.fps)
            # Latency, power and temperature take about as long again.
            self._pace.append((time.time() - measurement.time) / (2 * runs if is_first else runs))
        except DeviceError as error:
            if error.fault.blame != "hef":
                raise
            measurement.rejection = str(error)
        finally:
            self.current = None
        self._complaint = ""
        self._store.add_measurement(measurement)
        if is_first and measurement.fps:
            fps = statistics.median(measurement.fps)
            how = "computed from its parts, each measured" if result.parts else "measured"
            self._notify(Finding("note", f"Trial {result.trial}: {fps:.1f} FPS {how} on {meter.host}"))
        elif is_first:
            self._warn(f"Trial {result.trial}: {measurement.rejection}")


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
        batch_size=meter.settings.batch_size,
    )


def _since_reference(own: list[Measurement]) -> list[Measurement]:
    """The very first measurement counts as a reference."""
    ran = [m for m in own if m.purpose == "reference" or (m.fps and m.purpose == "first")]
    last = max((at for at, m in enumerate(ran) if m.purpose == "reference"), default=0)
    return ran[last + 1 :]
