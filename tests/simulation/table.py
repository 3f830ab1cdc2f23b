"""A compiler whose speeds come from a table of measurements. Each column is a knob under `space.extra`."""

import re

from autotune.builder.recipe.knobs import EXTRA
from tests.simulation.compiler import SPACE, Kind, Model, simulated_study
from tests.simulation.search import Search


class TableModel(Model):
    def __init__(self, columns, speeds, default_row, failure="no_valid_partition"):
        """`speeds` has the rows that build. A script without the lines gives `default_row`."""
        super().__init__(Kind(level_0_loss=0.001, last_cut_fails=None), 0)
        self.columns, self.speeds, self.default_row, self.failure = columns, speeds, default_row, failure

    def fps(self, params):
        stated = dict(re.findall(r"(\w+)=([-\d.]+)", params["script"]))
        pairs = zip(self.columns, self.default_row, strict=True)
        return self.speeds.get(tuple(float(stated.get(column, default)) for column, default in pairs))

    def compile(self, params):
        return 600, None if self.fps(params) else self.failure


def table_search(model, choices, **study):
    """As in a real search, the baseline has none of the lines, and the sampler sees only their text."""
    extras = {
        EXTRA + column: [f"allocator_param({column}={value:g})" for value in values]
        for column, values in zip(model.columns, choices, strict=True)
    }
    space = {knob: labels[:1] for knob, labels in SPACE.items()} | extras
    return Search(model, simulated_study(space=space, baseline=dict.fromkeys(extras, ""), **study))
