from stats import mean, median

values = [4.0, 1.0, 3.0, 2.0]
assert median(values) == 2.5
assert values == [4, 1, 3, 2]
assert median([9, 1, 5]) == 5
assert mean([1, 2]) == 1.5
