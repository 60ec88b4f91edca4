import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from agents.context import Sampling
from harness.engine.sampler import FAILED, adjust, draw

LOGITS = torch.randn(600, generator=torch.Generator().manual_seed(0)) * 2


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (1.0, 0.95), (0.7, 0.6), (1.5, 0.2)])
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_p, device):
    count = 8000
    expected = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, LOGITS[None]))[0].double()
    expected = expected.softmax(-1).numpy() * count
    samplings = [Sampling(1, temperature=temperature, top_p=top_p)] * count
    seen = np.bincount(draw(LOGITS.repeat(count, 1).to(device), samplings, list(range(count))), minlength=600)
    assert not seen[expected == 0].any()
    bins = np.where(expected >= 5, np.arange(600), expected.argmax())
    seen, expected = np.bincount(bins, seen), np.bincount(bins, expected)
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_a_draw_depends_on_seed_and_index_alone_and_survives_rounding():
    samplings = [Sampling(1, seed=seed, top_p=0.9) for seed in range(200)]
    batched = draw(LOGITS.repeat(200, 1), samplings, [7] * 200)
    jitter = torch.randn(600, generator=torch.Generator().manual_seed(1)) * 1e-5
    assert batched == [draw(LOGITS[None] + jitter, [sampling], [7])[0] for sampling in samplings]
    assert batched != draw(LOGITS.repeat(200, 1), samplings, [8] * 200)


def test_greedy_constrained_and_broken_rows():
    class OnlyThree:
        def allowed(self):
            return np.arange(10) == 3

    logits = torch.stack([LOGITS, LOGITS, LOGITS * torch.nan, LOGITS * torch.nan])
    greedy = Sampling(1, temperature=0)
    samplings = [greedy, Sampling(1, constraint=OnlyThree()), Sampling(1, top_p=0.9), greedy]
    adjust(logits[1], samplings[1], [0])
    assert draw(logits, samplings, [1] * 4) == [int(LOGITS.argmax()), 3, FAILED, FAILED]
