"""The rules between the values of one statement, which every script of the Model Zoo keeps."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.alls.commands import COMMANDS
from autotune.alls.settings import number
from autotune.alls.syntax import Statement, Value
from autotune.data.pixel_formats import FROM_YUV, PACKED

FORCED_RANGES = ("force_range_in", "force_range_out")
_ONE_FOR_EACH_LOSS = ("loss_layer_names", "loss_types", "loss_factors")
# How many positional arguments a command has when it names its layer.
_WITH_LAYER = {"normalization": 3, "input_conversion": 2, "resize": 1, "logits_layer": 1}


def broken_rules(statement: Statement) -> Iterator[str]:
    yield from _name_problems(statement)
    for argument in statement.arguments:
        if problem := _pair_problem(statement, argument.keyword, numbers_in(argument.value)):
            yield f"{argument.keyword} {problem}."
    lengths = {key: len(value.items) for key in _ONE_FOR_EACH_LOSS if (value := statement.get(key))}
    if len(set(lengths.values()) - {0}) > 1:
        counts = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        yield f"These lists need one entry for each loss layer, but {counts}."


def numbers_in(value: Value) -> list[float]:
    """It is empty unless the value holds only numbers."""
    found = [number(leaf.text) for leaf in value.leaves()]
    return [] if None in found else [each or 0.0 for each in found]


def _name_problems(statement: Statement) -> Iterator[str]:
    """A command returns one name for each layer that it adds."""
    name, given, names = statement.command, statement.positional, len(statement.targets)
    if name == "defuse" and len(given) == 2 and (parts := int(number(given[1].text) or 0)):
        least = parts if statement.get("defuse_type") else parts + 1  # the last layer joins the parts
        if not least <= names <= parts + 2:
            yield f"defuse into {parts} parts needs {least} to {parts + 2} names on its left, not {names}."
    if not COMMANDS[name].assigned:
        return
    kind = given[-1].text if name == "input_conversion" and given else name
    if name == "input_conversion" and kind not in (*PACKED, *FROM_YUV, "bgr_to_rgb"):
        wanted = names or 1  # a newer compiler's conversion
    else:
        wanted = 2 if kind in PACKED and kind in FROM_YUV else 1  # one layer unpacks, and one converts
    # Without a layer, the command is applied to each of the network's inputs.
    is_for_one = len(given) >= _WITH_LAYER[name] and given[_WITH_LAYER[name] - 1].kind == "word"
    if not names or names % wanted or (is_for_one and names != wanted):
        count, left = ("a name", f"my_{name}") if wanted == 1 else ("two names", "unpack1, to_rgb1")
        yield f"{kind} needs {count} on its left, not {names}: write `{left} = {name}(...)`."


def _pair_problem(statement: Statement, keyword: str | None, numbers: list[float]) -> str | None:
    if keyword in ("resize_shapes", "division_factors"):
        if len(numbers) != 2 or any(side < 1 or side % 1 for side in numbers):
            return "takes two whole numbers above 0: [height, width]"
    elif keyword in (*FORCED_RANGES, "clipping_values"):
        if not numbers or len(numbers) % 2:
            return "takes two numbers, with decimal points: [lowest, highest]"
        for low, high in zip(numbers[::2], numbers[1::2], strict=True):
            if low >= high:
                return f"must go from the lower number to the higher, not from {low:g} to {high:g}"
            if keyword in FORCED_RANGES and not low <= 0 <= high:
                return f"must hold 0. Write [{min(low, 0):g}, {max(high, 0):g}]"
            if (statement.word("mode") or "").startswith("percentile") and (low < 0 or high > 100):
                return "are percentiles, from 0 to 100. For the values themselves, write mode=manual"
    return None
