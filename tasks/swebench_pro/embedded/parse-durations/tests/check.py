from clock import format_duration
from durations import parse_duration

for seconds in (0, 59, 60, 3601, 5400, 90061):
    assert parse_duration(format_duration(seconds)) == seconds

for text in ("", "90", "1h30x"):
    try:
        parse_duration(text)
    except ValueError:
        continue
    raise AssertionError(f"{text!r} was accepted")
