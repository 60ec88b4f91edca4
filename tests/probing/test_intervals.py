import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from probing.intervals import clustered_interval, wilson_interval


@given(st.integers(0, 200), st.integers(0, 200))
def test_wilsons_interval_is_scipys(hits, misses):
    count = hits + misses
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson") if count else (0, 1)
    assert wilson_interval(hits / max(count, 1), count) == pytest.approx(tuple(expected))


@given(st.integers(2, 30), st.integers(1, 5))
def test_equal_clusters_give_students_interval_of_their_means(clusters, size):
    values = np.random.default_rng([clusters, size]).standard_normal((clusters, size))
    expected = (*stats.ttest_1samp(values.mean(1), 0).confidence_interval(), stats.sem(values.mean(1)))
    assert clustered_interval(values.ravel(), np.arange(clusters).repeat(size)) == pytest.approx(expected)


def test_one_cluster_has_no_interval():
    assert np.isnan(clustered_interval(np.arange(3.0), ["a"] * 3)).all()
