import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from safeclone.errors import InputError
from safeclone.evaluation import interval, upper_bound
from safeclone.evaluation.statistics import percent_at_most

counts = st.integers(1, 100_000).flatmap(lambda n: st.tuples(st.integers(0, n - 1), st.just(n)))


@given(counts, st.floats(0.5, 0.999))
def test_so_few_violations_are_rare_at_the_bound(count, confidence):
    bound = upper_bound(*count, confidence)
    assert binom.cdf(*count, bound) == pytest.approx(1 - confidence, rel=1e-5)


@given(st.integers(1, 1_000_000))
def test_none_and_all_have_closed_forms(episodes):
    assert upper_bound(0, episodes) == pytest.approx(1 - 0.05 ** (1 / episodes))
    assert upper_bound(episodes, episodes) == 1


@given(counts)
def test_the_bound_rises_with_violations_and_falls_with_episodes(count):
    k, n = count
    assert k / n < upper_bound(k, n + 1) + 1 / n
    assert upper_bound(k, n + 1) < upper_bound(k, n) < upper_bound(k + 1, n)


@given(st.integers(1, 200), st.floats(1e-4, 0.999))
def test_the_bound_covers_any_true_rate(episodes, rate):
    covered = [k for k in range(episodes + 1) if upper_bound(k, episodes) >= rate]
    assert binom.pmf(covered, episodes, rate).sum() >= 0.95 - 1e-9


@given(counts)
def test_the_interval_is_scipys(count):
    np.testing.assert_allclose(interval(*count), binomtest(*count).proportion_ci(), atol=1e-9)


@given(st.floats(1e-7, 1))
def test_a_printed_bound_is_rounded_up(bound):
    printed = float(percent_at_most(bound).removesuffix("%")) / 100
    assert bound * (1 - 1e-9) <= printed <= bound * 1.1 + 1e-12


@pytest.mark.parametrize(
    ("bound", "text"), [(0, "0%"), (0.00029953, "0.03%"), (0.0101, "1.1%"), (1, "100%")]
)
def test_printed_bounds(bound, text):
    assert percent_at_most(bound) == text


@pytest.mark.parametrize("function", [upper_bound, interval])
@pytest.mark.parametrize("arguments", [(-1, 5), (6, 5), (1, 5, 1), (1, 5, 0), (1, 5, np.nan)])
def test_impossible_counts_are_refused(function, arguments):
    with pytest.raises(InputError, match="A bound needs"):
        function(*arguments)
