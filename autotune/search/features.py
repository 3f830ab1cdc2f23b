"""Where each choice of a knob lies, so that a result at one choice says something about the others."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from autotune.recipe.knobs import EXTRA, RESOLUTION, Knob
from autotune.samplers.space import Feature, number_features
from autotune.search.history import History

# The digits in a name, such as conv12 or a16_w16, have no order.
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])")
_COMMENT = re.compile(r"#.*")
_SPAN_OF_NUMBERS = 2.0  # their ends differ more than two unordered choices do


def features_of(history: History, knob: Knob, choices: Sequence[str]) -> list[tuple[Feature, float]]:
    """Each comes with how far apart its ends are, in the unit of the knob's distances."""
    if len(choices) == 1:
        return []
    if knob.name.startswith(EXTRA):
        return [(each, _SPAN_OF_NUMBERS if each.ordered else 1) for each in features_of_lines(tuple(choices))]
    if knob.name == RESOLUTION:
        places = np.array([math.log(history.pixel_shares[size]) for size in choices])
    elif knob.position:
        places = np.array([knob.position(choice) for choice in choices])
    else:
        return [(_unordered(choices), 1)]
    span = float(np.ptp(places)) or 1
    return [(Feature((places - places.min()) / span), span)]


def _unordered(choices: Sequence[str]) -> Feature:
    return Feature(np.arange(len(choices), dtype=float), ordered=False)


@cache
def features_of_lines(choices: tuple[str, ...]) -> list[Feature]:
    """Script lines that differ only in their numbers are ordered by each of those numbers."""
    texts = [_COMMENT.sub("", lines) for lines in choices]
    forms = ["".join(_NUMBER.sub("0", text).split()) for text in texts]
    commonest = Counter(forms).most_common(1)[0][0]
    is_alike = np.array([form == commonest for form in forms])
    numbers = [_NUMBER.findall(text) if alike else [] for text, alike in zip(texts, is_alike, strict=True)]
    columns = (
        [float(each[place]) if each else None for each in numbers] for place in range(max(map(len, numbers)))
    )
    found = (feature for column in columns for feature in number_features(column))
    if not (varying := [feature for feature in found if np.ptp(feature.coordinates[is_alike]) > 0]):
        return [_unordered(choices)]
    others = Feature(np.where(is_alike, -1.0, np.arange(len(choices))), ordered=False)
    return varying if is_alike.all() else [*varying, others]
