from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from probing import ActivationDataset, ProbeSettings, Refusal, Site, analyse
from probing.analysis.samples import LabelledRows
from probing.analysis.splits import permuted_labels, sequential_p_value, stratified_folds
from tests import synthetic
from tests.synthetic import one_row_per_site

QUICK = {"k": (5, 20), "draws": 2, "permutations": 39, "compare": "none"}


def quick(dataset, **settings):
    return analyse(dataset, ProbeSettings(**QUICK | settings))


def verdicts(make, seeds):
    return Counter(quick(make(seed)).verdict for seed in range(seeds))


def gaussian(seed, count):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(2, count, 32))


def uneven_attempts(seed):
    rng, vectors = gaussian(seed, 30)
    instance = np.arange(30).repeat(rng.integers(1, 9, 30))
    labels = rng.random(len(instance)) < rng.beta(0.3, 0.3, 30)[instance]
    return one_row_per_site(vectors[:, instance], labels, instance_id=instance)


def calls(seed, shift=0.0):
    """Traces of very different lengths, several to an instance, each with its own rate of good calls."""
    rng, vectors = gaussian(seed, 60)
    lengths = rng.geometric(0.2, 60)
    trace, turn = np.arange(60).repeat(lengths), np.concatenate([np.arange(length) for length in lengths])
    labels = rng.random(len(trace)) < rng.beta(0.4, 0.4, 60)[trace]
    vectors = vectors[:, trace] + 0.3 * rng.normal(size=(2, len(trace), 32))
    vectors[1, :, :3] += shift * labels[:, None]
    instance = rng.integers(0, 30, 60)[trace]
    return one_row_per_site(vectors, labels, trace_id=trace, instance_id=instance, turn=turn, token_index=9 + 50 * turn)


def grouped(seed, conditions, shift=0.0):
    """The group sets the label's odds and is written all over the activations."""
    rng, vectors = gaussian(seed, 240)
    group = np.arange(240) % 4
    labels = rng.random(240) < np.array([0.15, 0.3, 0.7, 0.85])[group]
    vectors += 2 * rng.normal(size=(2, 4, 32))[:, group]
    vectors[0, :, :3] += shift * labels[:, None]
    return one_row_per_site(vectors, labels, group=group, instance_id=np.arange(240) // (4 if conditions else 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: synthetic.noise(seed, width=256, sites=3),
        lambda seed: synthetic.near_equal_turns(seed, width=32, sites=2, turns=4),
        uneven_attempts,
        calls,
    ],
)
def test_noise_is_rarely_a_signal(make):
    assert verdicts(make, 30)["no_signal"] >= 26  # A true rate of 5% passes 98 times in 100.


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: synthetic.length_only(seed, width=32, sites=2),
        lambda seed: grouped(seed, conditions=True),
        lambda seed: grouped(seed, conditions=False),
    ],
)
def test_a_label_that_length_or_group_explains_is_confounded(make):
    assert verdicts(make, 12)["confounded"] >= 11


def test_a_sharp_band_of_lengths_is_no_signal_in_a_small_sample():
    assert verdicts(lambda seed: synthetic.length_only(seed, 54, 32, 2, shapes=("band",)), 30)["signal"] <= 2


def test_a_signal_beside_an_effect_of_length_is_found():
    assert verdicts(lambda seed: synthetic.beside_length(seed, 100, 32, 2), 8)["signal"] >= 7


def test_a_planted_signal_is_found_at_its_site():
    for seed in range(4):
        report = quick(synthetic.planted(seed, width=512, sites=4))
        assert (report.verdict, report.best.layer, report.best.clears_gap_bar) == ("signal", seed, True)
        assert report.best.nested.auroc == pytest.approx(0.88, abs=0.08)
        assert len(report.best.stability.in_every_fold) >= 4


def test_a_signal_spread_over_all_dimensions_has_no_gap():
    _, vectors = gaussian(0, 200)
    labels = np.arange(200) < 100
    report = quick(one_row_per_site(vectors + 0.5 * labels[:, None], labels))
    assert (report.verdict, report.best.clears_gap_bar) == ("signal", False)


def test_a_signal_is_found_behind_a_stronger_confounded_site():
    rng, vectors = gaussian(0, 400)
    length, hidden = rng.normal(size=(2, 400))
    vectors[0, :, :5] += 3 * length[:, None]
    vectors[1, :, :5] += hidden[:, None]
    report = quick(one_row_per_site(vectors, 2 * length + hidden > 0, token_index=(2000 + 400 * length).astype(int)))
    assert [site.verdict for site in report.sites] == ["confounded", "signal"]
    assert (report.verdict, report.best.layer) == ("signal", 1)
    assert report.best.nested.auroc < report.sites[0].auroc - 0.1
    assert "strongest add nothing detectable" in report.reason and "The best of" not in report.reason


def test_near_equal_turns_with_random_labels_score_near_chance():
    reports = [quick(synthetic.near_equal_turns(seed, width=64, sites=2), pooling="each") for seed in range(4)]
    assert np.mean([site.auroc for report in reports for site in report.sites]) == pytest.approx(0.5, abs=0.12)


def test_the_nested_estimate_is_free_of_the_luck_of_the_best():
    found = [quick(synthetic.noise(seed, width=64, sites=8), permutations=19).best for seed in range(15)]
    assert np.mean([best.auroc for best in found]) > 0.62
    assert np.mean([best.nested.auroc for best in found]) == pytest.approx(0.5, abs=0.07)


def test_a_per_call_label_is_probed_call_by_call():
    dataset = calls(0, shift=3)
    report = quick(dataset)
    assert (report.verdict, report.best.layer, report.settings.pooling) == ("signal", 1, "each")
    assert report.best.counts.positives + report.best.counts.negatives == len(dataset.rows) / 2


def test_pairs_with_both_classes_in_every_instance_can_be_a_signal():
    _, vectors = gaussian(0, 80)
    labels = np.arange(80) % 2 == 0
    assert (
        quick(one_row_per_site(vectors + labels[:, None], labels, instance_id=np.arange(80) // 2)).verdict == "signal"
    )


def test_auroc_by_turn_uses_nothing_from_later_turns():
    _, vectors = gaussian(0, 400)
    trace, turn = np.divmod(np.arange(400), 4)
    labels = trace % 2 == 0
    vectors[:, labels & (turn == 3), :5] += 8
    dataset = one_row_per_site(vectors, labels, trace_id=trace, instance_id=trace, turn=turn, token_index=9 + turn)
    *early, last = (turn.probe.auroc for turn in quick(dataset).best.by_turn)
    assert len(early) == 3 and max(early) < 0.7 and last > 0.95
    assert quick(dataset, pooling="last").verdict == "signal"
    assert quick(dataset, pooling="first").best.auroc < 0.7
    assert quick(dataset, up_to_turn=2).best.auroc < 0.7


def test_foreseeing_the_turn_count_is_a_signal_and_reading_it_is_not():
    _, vectors = gaussian(0, 80)
    long = np.arange(80) % 2 == 0
    trace = np.arange(80).repeat(np.where(long, 5, 2))
    turn = np.arange(len(trace)) - np.searchsorted(trace, trace)
    columns = {"trace_id": trace, "instance_id": trace, "turn": turn, "token_index": 9 + turn}
    dataset = one_row_per_site((vectors + long[:, None])[:, trace], long[trace], **columns)
    assert [quick(dataset, pooling=pooling).verdict for pooling in ("first", "mean")] == ["signal", "confounded"]


def test_groups_are_left_out_and_compared_within():
    only_group, real = (quick(grouped(0, conditions=False, shift=shift)).best for shift in (0, 2))
    assert only_group.baselines.group > 0.7
    assert max(only_group.within_group.auroc, only_group.across_groups.auroc) < 0.65
    assert real.within_group.auroc > 0.8
    assert quick(grouped(0, conditions=False, shift=3), split="group").verdict == "signal"
    assert quick(grouped(0, conditions=False), split="group").verdict == "no_signal"


def test_shuffled_rows_give_the_same_report():
    dataset = calls(0, shift=1)
    order = np.random.default_rng(0).permutation(len(dataset.rows))
    shuffled = replace(dataset, rows=dataset.rows.take(order), read=lambda numbers: dataset.read(order[numbers]))
    assert quick(shuffled, compare="all") == quick(dataset, compare="all")


def test_missing_labels_and_thin_sites_are_left_out_and_counted():
    full = synthetic.planted(0, 100, 32, 3, auroc=0.99)
    rows = full.rows.to_pydict()
    rows["label_y"] = [None if i % 100 < 7 else label for i, label in enumerate(rows["label_y"])]
    kept = np.r_[:160, 200:212]
    report = quick(ActivationDataset.from_arrays(pa.table(rows).take(kept).to_pydict(), full.read(kept)))
    assert (report.verdict, report.unlabelled_traces) == ("signal", 7)
    assert [(site.counts.instances, site.unlabelled) for site in report.sites] == [(93, 7), (53, 7)]
    assert [site.layer for site in report.skipped] == [2]


def test_constant_activations_are_at_chance():
    report = quick(one_row_per_site(np.full((1, 40, 8), 0.1), np.arange(40) < 20), compare="all")
    assert (report.verdict, report.best.auroc, report.best.p_value) == ("no_signal", 0.5, 1)


@pytest.mark.parametrize("spelled", [(1, 0), (1.0, 0.0), ("TRUE", "false "), ("1", "0")])
def test_spellings_of_a_label_agree(spelled):
    (_, vectors), labels = gaussian(0, 40), np.arange(40) < 15
    assert quick(one_row_per_site(vectors, np.where(labels, *spelled))) == quick(one_row_per_site(vectors, labels))


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"label_y": np.arange(40) < 2}, {}, "2 positives and 38 negatives in 40"),
        ({"label_y": True}, {}, "40 positives and 0 negatives"),
        ({"label_y": np.nan}, {}, "missing in all"),
        ({"label_y": np.linspace(0, 1, 40)}, {}, "40 values from 0 to 1.*--threshold"),
        ({"label_y": "maybe"}, {}, "true or false.*maybe"),
        ({"instance_id": np.arange(40) % 5}, {}, "of 5 instances"),
        ({"label_z": True}, {}, "Name a label. The choices: y, z"),
        ({}, {"label": "nope"}, "no label 'nope'. The choices: y"),
        ({}, {"layers": (7,)}, "no layer 7. The choices: 0, 1"),
        ({"turn": 3}, {"up_to_turn": 1}, "0 samples"),
        ({"group": np.arange(40) % 2}, {"split": "group"}, "2 groups"),
        ({"group": np.arange(40) % 4, "instance_id": np.arange(40) // 4}, {"split": "group"}, "several of the 4"),
        ({"trace_id": "t", "instance_id": "i"}, {}, "39 rows at layer 0 pre_tool repeat a token"),
    ],
)
def test_bad_input_is_refused_with_the_counts_or_choices(columns, settings, message):
    with pytest.raises(Refusal, match=message):
        quick(one_row_per_site(gaussian(0, 40)[1], np.arange(40) < 20, **columns), **settings)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_an_unusable_vector_is_refused_by_name(value):
    _, vectors = gaussian(0, 40)
    vectors[1, 3, 0] = value
    with pytest.raises(Refusal, match=r"1 of 40 vectors at layer 1 pre_tool hold NaN.*000003"):
        quick(one_row_per_site(vectors, np.arange(40) < 20))


@pytest.mark.parametrize("seed", range(5))
def test_folds_and_permutations_keep_instances_whole(seed):
    rng = np.random.default_rng(seed)
    instance, truth = np.arange(24).repeat(rng.integers(1, 6, 24)), rng.permutation(24) < 8
    dataset = one_row_per_site(np.zeros((1, len(instance), 1)), truth[instance], instance_id=instance)
    samples = LabelledRows(dataset, ProbeSettings()).samples(Site(0, "pre_tool"))
    folds = stratified_folds(samples.labels, samples.instances, 4, seed)
    for labels in [samples.labels, *islice(permuted_labels(samples, folds, seed), 20)]:
        _, fold, label = np.unique([samples.instances, folds, labels], axis=1)
        assert len(fold) == 24 and np.bincount(fold, label).tolist() == [2, 2, 2, 2]


def test_sequential_p_values_are_uniform_under_the_null():
    draws = np.random.default_rng(0).random((4000, 200))
    p_values = np.array([sequential_p_value(row[1:], row[0]) for row in draws])
    for level in (0.01, 0.05, 0.25):
        assert (p_values <= level).mean() == pytest.approx(level, rel=0.1, abs=0.005)
