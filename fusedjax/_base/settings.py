"""Checked reads from the dictionary in a config.json."""

import math
from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]
# The bound on a count that reading a config makes a list of, so that a typo cannot fill memory.
MOST_LISTED = 2**16


def size(
    settings: Settings,
    name: str,
    default: int | None = None,
    *,
    least: int = 1,
    most: int = 2**31 - 1,
) -> int:
    """Returns an integer, by default a positive one."""
    value = _read(settings, name, default)
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        kind = "a positive integer" if least == 1 else f"an integer from {least}"
        raise ValueError(f"The config's `{name}` must be {kind} up to {most}. Received {value!r}.")
    return value


def number(settings: Settings, name: str, default: float | None = None) -> float:
    """Returns a positive, finite number."""
    value = _read(settings, name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"The config's `{name}` must be a positive number. Received {value!r}.")
    return float(value)


def flag(settings: Settings, name: str, default: bool = False) -> bool:
    value = _read(settings, name, default)
    if not isinstance(value, bool):
        raise ValueError(f"The config's `{name}` must be true or false. Received {value!r}.")
    return value


def optional_number(settings: Settings, name: str) -> float | None:
    return None if settings.get(name) is None else number(settings, name)


def section(settings: Settings, name: str, default: Settings | None = None) -> Settings:
    value = default if settings.get(name) is None else settings[name]
    if not isinstance(value, Mapping):
        raise ValueError(f"The config's `{name}` must be a dictionary. Received {value!r}.")
    return value


def check_supported(settings: Settings, name: str, *supported: Any) -> None:
    """Checks that a setting is absent, null or one of the values that the model implements."""
    value = settings.get(name)
    if value is not None and value not in supported:
        allowed = " or ".join(repr(each) for each in supported if each != {}) or "unset"
        raise ValueError(
            f"The config's `{name}` must be {allowed}. Received {value!r}, which fusedjax does "
            "not implement. If the model can do without it, change it in a copy of the config."
        )


def check_multiple(name: str, value: int, unit_name: str, unit: int) -> None:
    if value % unit:
        raise ValueError(
            f"The config's `{name}` must be a multiple of {unit_name}, {unit}. Received {value}."
        )


def _read(settings: Settings, name: str, default: Any) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if value is None:
        raise ValueError(f"The config must set `{name}`. It sets {', '.join(settings)}.")
    return value
