"""Single values as people type them. Each reader raises ValueError that says what to write."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import NamedTuple

from autotune.errors import suggestion

ARCHS_OF_DFC_3 = ("hailo8", "hailo8l", "hailo8r")
AIMS = ("fps", "app_fps", "latency", "accuracy")
ARCHS = (*ARCHS_OF_DFC_3, "hailo10h", "hailo10p", "hailo12l", "hailo15h", "hailo15m", "hailo15l")
NO_SIZE = "native"  # the resolution of a model that takes no image
LARGEST_SIDE = 16384
MOST_DAYS = 365

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


class Size(NamedTuple):
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"


def word(value: object) -> str:
    if isinstance(value, list | tuple | dict):
        raise ValueError("Give a single value here, not a list or a mapping.")
    text = str(value).strip()
    if len(text) > 200:
        raise ValueError(f"'{text[:30]}...' is too long for this setting.")
    return unicodedata.normalize("NFKC", text).lower().replace("\u2212", "-")


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "off", ""))


def number(value: object) -> float:
    text = word(value)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        whole, decimal = text.replace(",", ""), text.replace(",", ".")
        raise ValueError(f"'{text}' could be {whole} or {decimal}. Write one of those.")
    try:
        result = float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"'{value}' is not a number. Write one such as 2 or 0.5.") from None
    if not math.isfinite(result) or abs(result) > 1e15:
        raise ValueError(f"'{value}' is out of range. Write an ordinary number.")
    return result


def without_unit(value: object, unit: str) -> str:
    return word(value).removesuffix(unit).strip()


def positive(value: object) -> float:
    result = number(value)
    if result <= 0:
        raise ValueError(f"'{value}' must be above 0.")
    return result


def count(value: object) -> int:
    result = positive(value)
    if not result.is_integer():
        raise ValueError(f"'{value}' must be a whole number.")
    return int(result)


def fraction(value: object) -> float:
    text = word(value)
    return number(text[:-1]) / 100 if text.endswith("%") else number(text)


def one_of(value: object, valid: tuple[str, ...]) -> str:
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", word(value))
    if text not in valid:
        raise ValueError(f"'{value}' is not valid here.{suggestion(text, valid)}")
    return text


def archs(value: object) -> list[str]:
    """One chip or several. A space separates two only before `hailo`, since `Hailo 8L` is one."""
    named = (re.sub(r"[\s_-]", "", part) for part in re.split(r"[,;]|\s(?=hailo)", word(value)))
    chips = list(dict.fromkeys(filter(None, named)))
    for chip in chips or [""]:
        if chip not in ARCHS:
            typed = chip if len(chips) > 1 else value
            meant = chip.replace("81", "8l").replace("151", "15l")  # the letter looks like the digit
            raise ValueError(f"'{typed}' is not a Hailo architecture.{suggestion(meant, ARCHS)}")
    return chips


def arch(value: object) -> str:
    chip, *others = archs(value)
    if others:
        raise ValueError(
            f"Name one chip here, such as {chip}. Only the --arch of `autotune run` takes several."
        )
    return chip


def is_same_chip(arch: str, of_device: str) -> bool:
    """Running a HEF is not enough: a Hailo-8 runs those of a Hailo-8L. A Hailo-8R calls itself a Hailo-8."""
    return arch == of_device or (arch, of_device) == ("hailo8r", "hailo8")


def size(value: object) -> Size:
    match = re.fullmatch(r"(\d+)(?:\s*[x*\u00d7]\s*(\d+))?", word(value))
    if not match:
        raise ValueError(f"'{value}' is not a resolution. Write height x width, like 384x640, or native.")
    result = Size(int(match[1]), int(match[2] or match[1]))
    if not 0 < min(result) <= max(result) <= LARGEST_SIDE:
        raise ValueError(f"'{value}' is out of range: each side must be 1 to {LARGEST_SIDE}.")
    return result


def size_or_none(resolution: str) -> Size | None:
    return None if resolution == NO_SIZE else size(resolution)


def seconds(value: object) -> float:
    """A duration with units, such as 90min or 1h 30m."""
    text = word(value)
    part = r"(\d[\d.,]*)\s*([a-z]+)\s*"
    if re.fullmatch(r"[\d.,]+", text):
        raise ValueError(f"'{value}' has no unit. Write {text}s, {text}m or {text}h.")
    parts = re.findall(part, text)
    if not parts or re.sub(part, "", text) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"'{value}' is not a duration. Write one such as 45s, 90m or 2h.")
    return _in_range(value, sum(number(amount) * _SECONDS[unit] for amount, unit in parts))


def _in_range(value: object, total_seconds: float) -> float:
    if not 0 < total_seconds <= MOST_DAYS * 86400:
        raise ValueError(f"'{value}' must be above 0, and at most {MOST_DAYS} days.")
    return total_seconds


def hours(value: object) -> float:
    if re.search(r"[a-z]$", word(value)):
        return seconds(value) / 3600
    _in_range(value, number(value) * 3600)
    return number(value)


def clock_time(value: object) -> str:
    match = re.fullmatch(r"(\d{1,2})(?:[:.h](\d\d)(?::00)?)?\s*([ap]m)?", word(value))
    if match and (match[2] or match[3]):
        hour, minute = int(match[1]), int(match[2] or 0)
        latest = 12 if match[3] == "am" else 24
        if hour <= latest and minute < 60:
            if match[3] and hour <= 12:
                hour = hour % 12 + (12 if match[3] == "pm" else 0)
            return f"{hour % 24:02}:{minute:02}"
    raise ValueError(f"'{value}' is not a time of day. Write one such as 07:00.")


def byte_count(value: object) -> int:
    match = re.fullmatch(r"(\d[\d.,]*)\s*([mgt])(?:i?b)?", word(value))
    if not match:
        raise ValueError(f"'{value}' is not an amount of memory or disk. Write one such as 24GB or 500MB.")
    return int(positive(match[1]) * (1 << {"m": 20, "g": 30, "t": 40}[match[2]]))


def memory(value: object) -> str:
    """Kept as text, because a percentage means something else on each machine."""
    text = word(value)
    if not text.endswith("%"):
        byte_count(text)
    elif not 0 < fraction(text) <= 1:
        raise ValueError(f"'{value}' must be above 0% and at most 100%.")
    return text


def format_seconds(total: float) -> str:
    minutes, second = divmod(round(total), 60)
    hour, minute = divmod(minutes, 60)
    if hour:
        return f"{hour}h {minute:02}m"
    return f"{minute}m {second:02}s" if minute else f"{second}s"


def rounded_down(value: float, digits: int) -> str:
    """Format a value so that one just under its minimum is not shown as equal to it."""
    return f"{math.floor(round(value * 10**digits, 6)) / 10**digits:.{digits}f}"
