"""The real search loop, Optuna study, builder and stage cache, on the simulated executor."""

import tempfile
import threading
from pathlib import Path

from autotune.builder.builder import Builder
from autotune.builder.config.schema import Limits
from autotune.builder.stages.cache import StageCache
from autotune.search.build_agenda import BuildAgenda, Room
from autotune.search.loop import SearchLoop
from autotune.search.proposer import Proposer
from autotune.search.rules.history import History
from autotune.search.rules.state import SearchState
from autotune.search.study.store import Store, new_optuna_study
from tests.simulation.compiler import HOUR
from tests.simulation.executor import SimulatedExecutor

_IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None  # the cache syncs every stage


class Search:
    def __init__(self, model, study, *, store=None, sampler=None, watchdog=True):
        self.study, self.said = study, []
        self.optuna = None if store else new_optuna_study(study, None)
        self.store = store or Store.create(study, self.optuna)
        self.proposer = Proposer(self.store, sampler, self.said.append)
        self.executor = SimulatedExecutor(model, study, watchdog=watchdog)
        self._folder = tempfile.TemporaryDirectory(dir=_IN_MEMORY)
        self.cache = StageCache(Path(self._folder.name))
        (self.cache.root / "inputs").mkdir()
        (self.cache.root / "inputs" / study.spec.model.name).touch()

    def builder(self):
        return Builder(self.study.spec, self.cache.root, Limits(), self.executor)

    def run(self, hours=8, until=lambda result: False, **more):
        stop, end = threading.Event(), self.executor.now + hours * HOUR
        agenda = BuildAgenda(
            self.proposer,
            self.builder(),
            Room(),
            seconds_left=lambda: end - self.executor.now,
            stop=stop,
            on_result=lambda result: until(result) and stop.set(),
            clock=lambda: self.executor.now,
            **more,
        )
        SearchLoop(agenda, None, stop=stop).run()
        return agenda.stop_reason()

    def start_one(self):
        """Start the next trial and leave it running, as a parallel search does."""
        asked = self.proposer.next_trial(SearchState(History(self.study), HOUR))
        return asked and self.store.start(*asked, 0)

    @property
    def trials(self):
        """Those that ran, in order."""
        ran = (result for result in self.study.trials.values() if result.stages)
        return sorted(ran, key=lambda result: result.started)
