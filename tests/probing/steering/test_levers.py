"""The statistics of steering, on simulated sweeps."""

import numpy as np
import pytest
from scipy import optimize, special, stats

from probing.steering.doses import Arms, doses, interval, specific_shift
from probing.steering.levers import judge
from probing.steering.temperature import fit_temperature

ALPHAS = np.array([-1.5, -0.5, -0.15, -0.05, 0.05, 0.15, 0.5, 1.5])


def sweep(seed, slope=None, traces=12, noise=1.0, even=0.0, degenerate=0.0, outcome=None, instances=None):
    """Each direction has a slope of its own; the tested one is drawn like the others unless `slope` is given."""
    random, shape = np.random.default_rng(seed), (traces, 11, len(ALPHAS))
    slopes = random.standard_normal(11)
    slopes[0] = slopes[0] if slope is None else slope
    shift = (slopes[:, None] + noise * random.standard_normal((traces, 11, 1))) * ALPHAS
    shift[:, 0] -= even * np.abs(ALPHAS)
    changes = {"degenerate": np.zeros(shape)} | ({} if outcome is None else {"label_won": np.zeros(shape)})
    changes["degenerate"][:, 0] = degenerate
    if outcome is not None:
        changes["label_won"][:, 0] = outcome
    return doses(
        Arms(
            instances=np.arange(traces) if instances is None else instances,
            labels=np.arange(traces) % 2.0,
            alphas=ALPHAS,
            shifts={"specific": shift, "probability": special.expit(shift) - 0.5},
            rates={"diverged": 1.0 * (random.random(shape) < 0.5)},
            changes=changes,
            norms=np.ones((*shape, 4)),
            fits=np.full((*shape, 3), np.nan),
        )
    )


def test_a_random_direction_is_seldom_a_lever_and_a_strong_one_is():
    assert sum(judge(sweep(seed)).verdict == "lever" for seed in range(60)) <= 3
    assert all(judge(sweep(seed, slope=10)).verdict == "lever" for seed in range(10))


def test_breakage_is_no_lever():
    assert judge(sweep(0, slope=0, even=30)).verdict != "lever"
    assert judge(sweep(0, slope=10, degenerate=1)).verdict == "inconclusive"


def test_attempts_at_one_instance_count_once():
    assert judge(sweep(0, slope=10, instances=np.arange(12) % 3)).traces_needed == 6


def test_a_null_outcome_takes_enough_traces_and_a_moved_one_is_a_lever():
    few = judge(sweep(0, slope=0, traces=6, noise=0.1, outcome=0), "label_won")
    assert few.verdict == "inconclusive" and few.traces_needed > 6
    assert (
        judge(sweep(0, slope=0, traces=few.traces_needed, noise=0.1, outcome=0), "label_won").verdict == "nonspecific"
    )
    assert judge(sweep(0, slope=0, outcome=ALPHAS > 0.1), "label_won").verdict == "lever"


def test_a_lever_says_whether_the_outcome_moved():
    assert judge(sweep(0, slope=10, outcome=ALPHAS > 0.2), "label_won").moves_label
    target_only = judge(sweep(0, slope=10, outcome=0), "label_won")
    assert (target_only.verdict, target_only.moves_label) == ("lever", False)


def test_intervals_equal_scipys():
    values = np.random.default_rng(0).standard_normal(9)
    found = interval(np.r_[np.repeat(values, 2), np.nan], np.arange(19) // 2, "shift")
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    found = interval(1.0 * (np.arange(9) < 2), np.arange(9), "rate")
    assert (found.low, found.high) == pytest.approx(stats.binomtest(2, 9).proportion_ci(method="wilson"), abs=1e-4)


def paired(rose, fell, count):
    return interval(np.repeat([1.0, -1, 0], [rose, fell, count - rose - fell]), np.arange(count), "change")


@pytest.mark.parametrize("count", [2, 6, 12, 500])
def test_pairs_that_are_all_alike_are_not_certain(count):
    unseen = stats.binomtest(0, count).proportion_ci(method="wilson").high
    found = [(each.low, each.high) for each in (paired(0, 0, count), paired(count, 0, count), paired(0, count, count))]
    np.testing.assert_allclose(found, [(-unseen, unseen), (1 - 2 * unseen, 1), (-1, 2 * unseen - 1)], atol=1e-6)


def test_a_paired_interval_ends_where_the_score_test_rejects():
    found = paired(7, 2, 15)
    for change in (found.low, found.high):
        fall = optimize.minimize_scalar(
            lambda p, d=change: -stats.multinomial.logpmf([7, 2, 6], 15, [p + d, p, 1 - 2 * p - d]),
            bounds=(max(-change, 0), (1 - change) / 2),
        ).x
        assert abs(5 / 15 - change) / np.sqrt((2 * fall + change * (1 - change)) / 15) == pytest.approx(1.96, abs=1e-3)
    assert found.reach(2 * stats.norm.sf(5 / 9**0.5)) == pytest.approx(found.mean)


def test_an_interval_stays_within_what_is_possible():
    assert all(-1 <= (each := paired(a, b, 6)).low < each.high <= 1 for a in range(7) for b in range(7 - a))
    assert (
        flat_sweep([0.5], 0, 1.0 * (np.arange(12)[:, None] > 0) * 0.99)[0].measures["probability"].direction.high == 1
    )
    turns = interval(np.array([3.0, 5, 4, 9]), np.arange(4), "change")
    assert (turns.low, turns.high) == pytest.approx(stats.ttest_1samp([3, 5, 4, 9], 0).confidence_interval())


def test_few_outcomes_neither_rule_a_lever_out_nor_show_one():
    assert judge(sweep(0, slope=0, traces=12, noise=0.1, outcome=0), "label_won").verdict == "inconclusive"
    # Six of six has a chance of 1 in 32, and twelve tests are made.
    assert judge(sweep(0, slope=0, traces=6, noise=0.1, outcome=ALPHAS > 0.1), "label_won").verdict == "inconclusive"


@pytest.mark.parametrize("scale", [0.0, 0.4, 1.0, 3.0])
def test_a_temperature_is_recovered(scale):
    logits = 3 * np.random.default_rng(0).standard_normal((2, 500)).astype(np.float32)
    fit = fit_temperature(special.log_softmax(logits, -1), special.log_softmax(scale * logits, -1))
    assert fit.scale == pytest.approx(scale, abs=1e-3) and fit.unexplained < 1e-4


def test_the_temperature_correction_only_shrinks():
    assert specific_shift(np.array([2, 2, 2, -2]), np.array([0.5, 3, -1, -0.5])).tolist() == [1.5, 0, 2, -1.5]


def flat_sweep(alphas, specific, probability, diverged=0.0, scored=12):
    """The tested direction has the given effect at each alpha, and the random ones next to none."""
    shape = (12, 11, len(alphas))
    noise = 1e-3 * np.random.default_rng(0).standard_normal(shape)
    shift, moved, changed = noise.copy(), noise.copy(), np.zeros(shape)
    shift[:, 0] += specific
    moved[:, 0] += probability
    changed[:, 0] = diverged
    shift[scored:] = moved[scored:] = np.nan
    return doses(
        Arms(
            instances=np.arange(12),
            labels=np.full(12, np.nan),
            alphas=np.array(alphas),
            shifts={"specific": shift, "probability": moved},
            rates={"diverged": changed},
            changes={},
            norms=np.ones((*shape, 4)),
            fits=np.full((*shape, 3), np.nan),
        )
    )


def test_a_reason_names_the_doses_tried_and_the_figure_that_decided():
    found = judge(flat_sweep([-1.5, -0.15, 0.15, 1.5], 0, [0.3, 0, 0, 0]))
    assert (found.verdict, found.alpha) == ("amplitude_bound", -1.5)
    assert "up to 0.15 residual norms" in found.reason and "probability by 0.30" in found.reason
    locked = judge(flat_sweep([-1.5, -0.15, 0.15, 4], 0, 0))
    assert locked.verdict == "template_locked" and "-1.5 to +4" in locked.reason and "reaches 24%" in locked.reason
    assert "No dose was at most 0.5" in judge(flat_sweep([-1.5, 1.5], 0, 0)).reason


def test_a_large_effect_is_never_said_to_be_absent():
    few = judge(flat_sweep([-0.15, 0.15], [-3, 3], [-0.4, 0.4], scored=4))
    assert few.verdict == "inconclusive" and "4 instances" in few.reason
    even = judge(flat_sweep([-0.15, 0.15], -3, -0.4))
    assert even.verdict == "nonspecific" and "pushes the same way" in even.reason
