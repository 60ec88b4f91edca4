from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probing import Probe, ProbeSettings, Refusal, analyse, evaluate, train_probe
from tests.synthetic import one_row_per_site

SCALES = np.r_[1.0, 10.0, np.ones(30)]


def data(seed, count=400, turns=1):
    """Dimensions 0 and 1 tell as much as each other, on scales ten apart."""
    rng = np.random.default_rng(seed)
    trace, turn = np.divmod(np.arange(count * turns), turns)
    labels = (rng.random(count) < 0.3)[trace]
    vectors = rng.normal(size=(1, len(trace), 32))
    vectors[0, :, :2] += 1.2 * labels[:, None]
    ids = [f"{seed}-{number:05}" for number in trace]
    columns = {"trace_id": ids, "instance_id": ids, "turn": turn, "token_index": 9 + turn}
    return one_row_per_site(vectors * SCALES + 50, labels, **columns)


def arrays(dataset):
    return dataset.vectors(np.arange(len(dataset.rows))), dataset.rows["label_y"].to_numpy()


def trained(dataset, **settings):
    return train_probe(dataset, analyse(dataset, ProbeSettings(k=(2,), permutations=19, **settings)))


@pytest.fixture(scope="module")
def probe():
    return trained(data(0))


def test_directions_are_in_the_residuals_own_coordinates(probe):
    x, y = arrays(data(0))
    scaler, model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[:, :2], y)
    difference = x[y].mean(0) - x[~y].mean(0)
    full_scaler, l1 = make_pipeline(StandardScaler(), LogisticRegression(l1_ratio=1, solver="liblinear")).fit(x, y)
    expected = {
        "l1": l1.coef_[0] / full_scaler.scale_,
        "probe": np.pad(model.coef_[0] / scaler.scale_, (0, 30)),
        "top_k": np.pad(difference[:2], (0, 30)),
        "mean_difference": difference,
    }
    for kind, vector in expected.items():
        np.testing.assert_allclose(probe.direction(kind), vector / np.linalg.norm(vector), atol=1e-3)
        assert probe.card.sigmas[kind] == pytest.approx((x @ probe.direction(kind)).std(), rel=1e-3)


def test_probabilities_are_calibrated_on_new_data(probe):
    x, y = arrays(data(1, 20000))
    probabilities = probe.probabilities(x)
    for low, high in [(0, 0.2), (0.2, 0.5), (0.5, 1)]:
        inside = (probabilities >= low) & (probabilities < high)
        assert y[inside].mean() == pytest.approx(probabilities[inside].mean(), abs=0.06)


def test_a_live_score_pools_past_turns_as_training_did():
    dataset = data(0, 100, turns=3)
    probe, vectors = trained(dataset, up_to_turn=1), arrays(dataset)[0][:3]
    assert probe.score(vectors[:0], []) is None
    assert probe.score(vectors[:1], [0]) == pytest.approx(probe.probabilities(vectors[0]))
    assert probe.score(vectors, [0, 1, 2]) == pytest.approx(probe.probabilities(vectors[:2].mean(0)), abs=1e-4)
    with pytest.raises(Refusal, match="width 32"):
        probe.score(vectors[:, :5], [0, 1, 2])


def test_a_saved_probe_is_the_same_probe(probe, tmp_path):
    probe.save(str(tmp_path))
    loaded, x = Probe.load(f"{tmp_path}/probe.json"), arrays(data(1))[0]
    assert loaded.card == probe.card
    assert (loaded.card.label, loaded.card.environment) == ("y", {"model": "synthetic"})
    np.testing.assert_array_equal(loaded.probabilities(x), probe.probabilities(x))
    np.testing.assert_array_equal(load_file(tmp_path / "probe.safetensors")["direction"], probe.direction())


def test_the_data_hash_follows_the_data(probe):
    assert trained(data(0), seed=1).card.data_hash == probe.card.data_hash != trained(data(1)).card.data_hash


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("probe.safetensors", lambda content: content[:-1], "damaged"),
        ("probe.json", lambda content: content[:50], "cannot be read"),
        ("probe.json", lambda content: content.replace(b'"format_version": 1', b'"format_version": 2'), "format 2"),
    ],
)
def test_a_damaged_or_newer_probe_is_named(probe, tmp_path, name, change, message):
    probe.save(tmp_path)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(Refusal, match=message):
        Probe.load(tmp_path)


def test_a_probe_for_another_label_is_not_overwritten(probe, tmp_path):
    probe.save(tmp_path)
    with pytest.raises(Refusal, match="did not write it as a probe for 'z'"):
        replace(probe, card=probe.card.model_copy(update={"label": "z"})).save(tmp_path)
    assert Probe.load(tmp_path).card == probe.card


def test_transfer_keeps_training_instances_apart_and_names_a_changed_environment(probe):
    fresh = evaluate(probe, replace(data(1), environment={"model": "other"}))
    assert fresh.seen_instances is None and fresh.new_instances.probe.auroc == pytest.approx(0.885, abs=0.05)
    assert fresh.new_instances.brier < fresh.new_instances.base_rate_brier
    assert "'other'" in fresh.environment_changes[0]
    overlapping = evaluate(probe, data(0, 500))
    assert (overlapping.seen_instances.counts.instances, overlapping.new_instances.counts.instances) == (400, 100)
