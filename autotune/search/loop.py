"""The search loop. Worker threads do the work, and only the loop's own thread changes the study."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from autotune.builder.stages.stage import Interrupted
from autotune.search.budget import MOST_JOBS
from autotune.search.build_agenda import BuildAgenda
from autotune.search.device_agenda import DeviceAgenda
from autotune.search.work import Work

_TICK_SECONDS = 0.5


class SearchLoop:
    def __init__(
        self,
        builds: BuildAgenda | None,
        device: DeviceAgenda | None,
        *,
        stop: threading.Event,
        is_out_of_time: Callable[[], bool] = lambda: False,
        on_tick: Callable[[list[Work[Any]]], None] = lambda running: None,
    ) -> None:
        """Each agenda says what is due next: for the compiler, and for the device."""
        self._builds, self._device, self._stop = builds, device, stop
        self._is_out_of_time, self._on_tick = is_out_of_time, on_tick
        self._running: dict[Future[Any], Work[Any]] = {}
        self._error: BaseException | None = None

    def run(self) -> None:
        """Return when nothing runs and nothing is due. An error is raised once all work has stopped."""
        with ThreadPoolExecutor(MOST_JOBS + 2) as pool:
            while True:
                try:
                    if not self._turn(pool):
                        break
                except BaseException as error:
                    self._error = self._error or error
        if self._error:
            raise self._error

    def _turn(self, pool: ThreadPoolExecutor) -> bool:
        """Start what is due, and store what has ended. Returns whether to go on."""
        is_stopped = self._stop.is_set() or self._error is not None
        if self._builds and is_stopped:
            self._builds.stop()
        if self._device and (is_stopped or self._is_out_of_time()):
            self._device.stop(checks_too=is_stopped)
        while not is_stopped and (work := self._next_work()):
            self._running[pool.submit(work.run)] = work
        if not self._running and (is_stopped or not (self._device and self._device.is_waiting)):
            return False
        if self._error is None:
            self._on_tick(list(self._running.values()))
        if not self._running:
            self._stop.wait(_TICK_SECONDS)
        for future in wait(self._running, _TICK_SECONDS, FIRST_COMPLETED).done:
            with suppress(Interrupted):
                self._running.pop(future).finish(future)
        return True

    def _next_work(self) -> Work[Any] | None:
        building = [work for work in self._running.values() if not work.is_on_device]
        if self._builds and (work := self._builds.next_work(building)):
            return work
        if self._device and len(building) == len(self._running):
            return self._device.next_work(has_search_ended=not building)
        return None
