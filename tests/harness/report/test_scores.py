import numpy as np

from harness import Run, load_dataset, run_task
from harness.report.scores import Scorer
from probing import ProbeSettings, analyse, train_probe
from probing.analysis.crossfit import held_out_probes
from probing.analysis.samples import LabelledRows
from tests.harness.doubling import Doubling


def test_calibration_never_scores_an_instance_with_a_probe_that_saw_it(tmp_path, settings):
    def extended(count):
        run_task(Doubling(Doubling.Settings(count=28)), tmp_path, settings(max_turns=3, limit=count))
        return load_dataset(tmp_path)

    first = extended(24)
    probe = train_probe(first, analyse(first, ProbeSettings(label="correct", k=(5,), permutations=19, compare="none")))
    dataset = extended(28)
    found, stand_ins = Scorer(probe, [Run(tmp_path)]).predictions, held_out_probes(probe, dataset)
    rows = LabelledRows(dataset, probe.card.settings)
    samples = rows.samples(probe.site)
    features = samples.pool(rows.vectors(probe.site, samples.rows))
    order = np.argsort(samples.instances)
    for feature, number, probability in zip(
        features[order], samples.instances[order], found.probabilities, strict=True
    ):
        scorer = stand_ins.get(id := rows.instance_ids[number], probe)
        assert id not in scorer.card.instances and np.isclose(probability, scorer.probabilities(feature))
    assert (found.cross_fitted.sum(), len(found.labels)) == (24, 28)
