"""Durations as text."""

UNITS = {"h": 3600, "m": 60, "s": 1}


def format_duration(seconds: int) -> str:
    parts = []
    for unit, size in UNITS.items():
        count, seconds = divmod(seconds, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"
