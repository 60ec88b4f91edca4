import pytest
import torch

from agents.context import Sampling
from agents.errors import UserError
from harness.engine import Add, Engine, EngineOptions, Erase, Replace, Skip
from tests.plain import plain_pass, random_tokens, relative_error, together
from tests.tiny import tiny_model

LAYERS = [0, 1, 2, 3]
DIRECTION, CENTER, NOISE = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
UNIT = DIRECTION / DIRECTION.norm()
READER = DIRECTION + NOISE

# Each intervention beside the same change written as an ordinary hook.
ARMS = [
    [],
    [(Add(1, DIRECTION, 3.0, start=59, stop=60), lambda x, h: h + 3 * UNIT)],
    [(Add(0, DIRECTION, -0.5, relative=True, start=50), lambda x, h: h - 0.5 * h.norm(dim=1, keepdim=True) * UNIT)],
    [(Erase(2, DIRECTION, start=1), lambda x, h: h - (h @ UNIT)[:, None] * UNIT)],
    [(Erase(1, DIRECTION, CENTER, READER), lambda x, h: h - ((h - CENTER) @ READER)[:, None] * UNIT / (UNIT @ READER))],
    [(Replace(1, CENTER, start=63, stop=64), lambda x, h: CENTER.expand_as(h))],
    [(Skip(0), lambda x, h: x), (Skip(3, start=61), lambda x, h: x)],
    [
        (Add(1, CENTER, 2.0, start=40), lambda x, h: h + 2 * CENTER / CENTER.norm()),
        (Erase(1, DIRECTION, start=55), lambda x, h: h - (h @ UNIT)[:, None] * UNIT),
    ],
]


def small_engine(model):
    return Engine(model, LAYERS, EngineOptions(memory_gb=0.05))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_each_sequence_equals_its_own_hooks_stepwise_and_forced(family, device):
    model, prompt = tiny_model(family).to(device), random_tokens(60, 0)
    engine = small_engine(model)

    async def stepwise_then_forced(arm):
        drawn, forced = (engine.sequence(intervention for intervention, _ in arm) for _ in range(2))
        drawn.append(prompt)
        reply = await drawn.sample(Sampling(10, watch=lambda index, token: True))
        await drawn.capture(range(59, 69))
        forced.append(prompt)
        scores = await forced.score(reply, hold=range(59, 69))
        await forced.capture(range(59, 69))
        return drawn, forced, scores

    for arm, (drawn, forced, scores) in zip(ARMS, together(*map(stepwise_then_forced, ARMS)), strict=True):
        hooks = [(each.layer, slice(each.start, each.stop), hook) for each, hook in arm]
        residuals, logprobs = plain_pass(model, drawn.tokens, hooks)
        for sequence in (drawn, forced):
            assert relative_error(torch.stack(list(sequence.captured.values())), residuals[59:69]) < 1e-4
            for each, _ in arm:
                assert sorted(sequence.applied[each]) == list(range(each.start, each.stop or 69))
        assert scores == pytest.approx(logprobs[range(59, 69), drawn.tokens[60:]].tolist(), abs=1e-4)


def test_a_change_that_rounding_erases_is_reported():
    engine = small_engine(tiny_model("llama").bfloat16())
    nudge = Add(1, torch.eye(64)[0], 0.2)
    sequence = engine.sequence([Replace(1, torch.full([64], 100.0)), nudge])
    sequence.append([1, 2])
    together(sequence.compute(2))
    assert sequence.applied[nudge][1] == pytest.approx((800, 800, 0.2, 0), abs=1e-4)


@pytest.mark.parametrize(
    ("intervention", "message"),
    [
        (Add(0, torch.ones(63), 1.0), "width 64"),
        (Add(0, torch.zeros(64), 1.0), "zero"),
        (Erase(0, torch.full([64], torch.nan)), "NaN"),
        (Add(0, DIRECTION, float("inf")), "not finite"),
        (Skip(4), "no layer 4"),
        (Skip(0, start=1), "already computed"),
    ],
)
def test_unusable_interventions_are_refused(intervention, message):
    sequence = small_engine(tiny_model("llama")).sequence()
    sequence.append([1, 2])
    together(sequence.compute(2))
    with pytest.raises(UserError, match=message):
        sequence.fork([intervention])
