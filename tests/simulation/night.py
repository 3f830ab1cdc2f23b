"""The real coordinator and Optuna store, on the simulated compiler."""

import threading

from autotune.search.planner import Planner
from optuna.storages import InMemoryStorage

from autotune.search.loop import SearchLoop
from autotune.study.store import Store
from tests.simulation.compiler import HOUR, SimulatedBuilder


class Night:
    def __init__(self, model, study, *, planner=Planner, **switches):
        self.study, self._planner = study, planner
        self.store = Store.create(study, InMemoryStorage())
        self.builder = SimulatedBuilder(model, study, **switches)

    def run(self, hours=8, until=lambda record: False):
        stop, end = threading.Event(), self.builder.now + hours * HOUR
        coordinator = SearchLoop(
            self.store,
            self.builder,
            seconds_left=lambda: end - self.builder.now,
            stop=stop,
            on_result=lambda record: until(record) and stop.set(),
            clock=lambda: self.builder.now,
        )
        coordinator.planner = self._planner
        return coordinator.run(lanes=1)

    @property
    def trials(self):
        """Those that ran, in order."""
        ran = (record for record in self.study.trials.values() if record.stages)
        return sorted(ran, key=lambda record: record.started)
