"""Summary statistics."""


def mean(values: list[float]) -> float:
    return sum(values) / len(values)


def median(values: list[float]) -> float:
    values.sort()
    return values[len(values) // 2]
