import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from agents.errors import InfrastructureError, UserError
from harness.engine import Add, EngineOptions, Erase, Skip
from harness.engine.scan import Scanner
from harness.engine.token_pairs import TokenPair
from harness.engine.tree import Tree
from tests.plain import plain_pass, random_tokens, relative_error
from tests.tiny import FAMILIES, tiny_model

U, R, CENTRE = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
UNIT = U / U.norm()
CONDITIONS = [
    ((), []),
    ((Skip(0), Skip(2)), [(0, 0, None, lambda x, h: x), (2, 0, None, lambda x, h: x)]),
    ((Skip(3),), [(3, 0, None, lambda x, h: x)]),
    ((Erase(0, U),), [(0, 0, None, lambda x, h: h - (h @ UNIT)[:, None] * UNIT)]),
    (
        (Erase(1, U, CENTRE, U + R, start=1),),
        [(1, 1, None, lambda x, h: h - ((h - CENTRE) @ (U + R) / (U @ (U + R)))[:, None] * U)],
    ),
    ((Add(1, U, -2.0, start=2, stop=5),), [(1, 2, 5, lambda x, h: h - 2 * UNIT)]),
    ((Skip(1), Add(1, U, 1.0)), [(1, 0, None, lambda x, h: x + UNIT)]),
]


def varied_pairs(seed):
    """Prefixes of every kind: none, shared between pairs, a whole text; and texts longer than a sliding window."""
    rng = random.Random(seed)

    def text(low, high):
        return tuple(rng.choices(range(4), k=rng.randint(low, high)))

    stems = [text(0, 5) for _ in range(4)]
    return [
        *(TokenPair(stem + text(2, 5), stem + text(1, 5)) for stem in stems),
        TokenPair((5, 6, 7), (5, 6, 8)),
        TokenPair((5, 6, 7, 9), (5,)),
        TokenPair((9, 6), (8, 6, 7)),
        TokenPair(text(40, 40), text(35, 35)),
    ]


def plain_margin(model, pair, edits):
    shift, totals = len(pair.context), []
    moved = [(layer, slice(shift + start, stop and shift + stop), change) for layer, start, stop, change in edits]
    for text in (pair.good, pair.bad):
        logprobs = plain_pass(model, pair.context + text, moved)[1]
        totals.append(sum(float(logprobs[shift + at - 1, text[at]]) for at in range(1, len(text))))
    return totals[0] - totals[1]


def check(model, pairs, **options):
    scanner = Scanner(model, EngineOptions(memory_gb=0.1, **options))
    scan = scanner.margins(pairs, [condition for condition, _ in CONDITIONS])
    expected = [[plain_margin(model, pair, edits) for pair in pairs] for _, edits in CONDITIONS]
    np.testing.assert_allclose(scan.margins_CP, expected, atol=1e-3)
    np.testing.assert_allclose(scan.applied_C, 1, atol=1e-4)
    found = scanner.residuals(pairs, [2, 0])
    for pair, sides in zip(pairs, found.rows, strict=True):
        for text, rows in zip((pair.good, pair.bad), sides, strict=True):
            plain = plain_pass(model, pair.context + text)[0][len(pair.context) :, [2, 0]]
            assert relative_error(torch.from_numpy(found.values_LRD[:, rows]).transpose(0, 1), plain) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_margins_and_residuals_equal_hooks_on_a_plain_pass(family, device):
    check(tiny_model(family).to(device), varied_pairs(len(family)))


def test_a_head_with_a_bias(device):
    model = tiny_model("llama")
    model.lm_head.bias = torch.nn.Parameter(torch.randn(256), requires_grad=False)
    check(model.to(device), varied_pairs(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["scaled logits", "attention"])
def test_a_tree_that_differs_from_the_stock_pass_is_refused(dtype, fault, monkeypatch):
    model = tiny_model("llama").to(dtype)
    if fault == "attention":
        monkeypatch.setattr(Tree, "collect", lambda tree, values, own=Tree.collect: own(tree, values.flip(1)))
    else:
        model.register_forward_hook(lambda _, __, output: replace(output, logits=3 * output.logits))
    with pytest.raises(InfrastructureError, match="cannot scan this llama model exactly"):
        Scanner(model).margins(varied_pairs(0))


def test_the_size_of_a_pass_changes_nothing(device):
    check(tiny_model("qwen3_5_text").to(device), varied_pairs(1), step_tokens=16)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_contexts_go_through_sequences_with_the_same_results(family, device, monkeypatch):
    monkeypatch.setattr("harness.engine.scan.SHORT", 30)
    trace, other = tuple(random_tokens(90, 0)), tuple(random_tokens(10, 1))
    pairs = [
        TokenPair((1, 2, 3, 4), (1, 2, 5), trace),
        TokenPair((5, 6, 7), (5, 6, 8)),
        TokenPair((1, 2, 3), (4, 2), other),
        TokenPair((1, 2, 3), (1, 2), trace[:30]),
        TokenPair(trace[:35], trace[:33] + other[:3]),
    ]
    check(tiny_model(family).to(device), pairs, max_sequences=4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_bfloat16_stays_close_and_reports_a_change_that_rounding_removed(family, device):
    model, pairs = tiny_model(family).to(device), varied_pairs(0)[:-1]
    exact = Scanner(model).margins(pairs).margins_CP[0]
    scan = Scanner(model.bfloat16()).margins(pairs, [(), (Add(2, U, 1e-6),), (Add(2, U, 5.0),)])
    np.testing.assert_allclose(scan.margins_CP[0], exact, atol=0.3)
    assert scan.applied_C[1] < 0.5 < 0.95 < scan.applied_C[2]


def test_bfloat16_keeps_to_a_sliding_window():
    model, text = tiny_model("mistral"), tuple(random_tokens(60, 0))
    expected = plain_pass(model, text)[0][:, 3]
    found = Scanner(model.bfloat16()).residuals([TokenPair(text, text[:9])], [3])
    assert relative_error(torch.from_numpy(found.values_LRD[0, found.rows[0][0]]), expected) < 0.1


@pytest.mark.parametrize(
    ("pair", "condition", "message"),
    [
        (TokenPair((1,), (2,)), (), "nothing to score"),
        (TokenPair((1, 256), (1, 2)), (), "outside the model's vocabulary"),
        (TokenPair((1,) * 3000, (1, 2)), (), "more than the model's context"),
        (TokenPair((1, 3), (1, 2)), (Skip(4),), "no layer 4"),
        (TokenPair((1, 3), (1, 2)), (Erase(1, torch.zeros(64)),), "zero"),
    ],
)
def test_bad_requests_are_refused(pair, condition, message):
    with pytest.raises(UserError, match=message):
        Scanner(tiny_model("gpt2")).margins([pair], [condition])
