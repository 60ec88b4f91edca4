"""A model runs exactly, or is refused in one line."""

import runpy
from pathlib import Path

import pytest
import torch
from accelerate import dispatch_model
from transformers.models.gemma2 import modeling_gemma2

from agents.errors import UserError
from harness.engine import Engine, EngineOptions
from harness.engine.anatomy import Head
from harness.engine.scan import Scanner
from harness.engine.survey import survey
from tests.harness.engine.checkpoints import TOKENS, captured
from tests.plain import plain_pass, relative_error
from tests.tiny import tiny_model

judge = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "families.py"))["judge"]
EXACT = "cohere gemma2 gemma3 gemma4 mistral3 ministral3 gpt_oss qwen3_next deepseek_v3 opt moshi"
REFUSED = {
    "granitemoehybrid": "GraniteMoeHybridMambaLayer",
    "lfm2": "Lfm2ShortConv",
    "gpt_neo": "mixes tokens in GPTNeoAttention",
    "llama4_text": "chunked attention",
    "llama4_text/unchunked": "get_seq_length",
    "deepseek_v32": "more from the cache than keys and values",
    "doge": "mask of its own",
    "phi3/longrope": "longrope",
    "qwen4_text": "one residual stream",
    "paligemma": "attend to later ones",
    "bart": "position_ids",
    "roberta": "count positions from 0",
}


@pytest.mark.parametrize("family", ["granitemoehybrid/attention-only", *EXACT.split()])
def test_families_that_run_exactly(family):
    assert (verdict := judge(family)).kind == "exact", verdict


@pytest.mark.parametrize("family", REFUSED)
def test_families_that_are_refused(family):
    kind, detail = judge(family)
    assert kind == "refused" and REFUSED[family] in detail and "\n" not in detail


def wrap(module, change):
    """Has `change` called with the module's own forward pass and its arguments, in the module and in its copies."""
    stock = type(module)

    def forward(self, *args, **kwargs):
        return change(lambda *given, **named: stock.forward(self, *given, **named), *args, **kwargs)

    module.__class__ = type(stock.__name__, (stock,), {"forward": forward})


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("2.mlp", lambda run, x: run(x) + 1e-4 * x.roll(1, dims=1), "block 2 mixes tokens in LlamaMLP"),
        ("1", lambda run, *a, **k: (run(*a, **k),), "block 1 returns more than the residual stream"),
        ("1", lambda run, x, **k: run(x.mul_(2), **k), "block 1 overwrites its input"),
        ("3.self_attn", lambda run, **k: run(**k, position_bias=torch.zeros(1)), "`position_bias`"),
        ("0.self_attn", lambda run, **k: run(**k, sliding_window=9000), "window of 9000 tokens that its mask"),
        (
            "0.self_attn",
            lambda run, attention_mask, **k: run(attention_mask=attention_mask + 1, **k),
            "mask of its own",
        ),
    ],
)
def test_what_rounding_would_hide_is_refused_in_bfloat16(part, change, message):
    model = tiny_model("llama").bfloat16()
    wrap(model.model.layers.get_submodule(part), change)
    for user in (Engine, Scanner):
        with pytest.raises(UserError, match=f"'llama' architecture exactly: .*{message}"):
            user(model)


def test_a_cap_that_only_large_scores_reach_cannot_hide_in_the_attention_function(monkeypatch):
    model, stock = tiny_model("gemma2", attn_logit_softcapping=None), modeling_gemma2.eager_attention_forward
    model.set_attn_implementation("eager")
    monkeypatch.setattr(modeling_gemma2, "eager_attention_forward", lambda *a, **k: stock(*a, **k | {"softcap": 50.0}))
    with pytest.raises(UserError, match="not softmax attention"):
        survey(model)


def test_a_small_error_in_the_scale_of_logits_shows_in_bfloat16(monkeypatch):
    monkeypatch.setattr(Head, "__call__", lambda head, output, own=Head.__call__: 1.03 * own(head, output))
    with pytest.raises(UserError, match="logits differ from the stock forward pass"):
        Engine(tiny_model("llama").bfloat16(), options=EngineOptions(memory_gb=0.05))


def test_a_window_far_beyond_any_check_is_read_from_the_mask():
    mixers = survey(tiny_model("gemma3_text", sliding_window=20_000)).mixers
    assert [mixer.scoring.window for mixer in mixers] == [20_000, None] * 2


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_the_hooks_that_spread_a_model_over_devices_change_nothing(family):
    parts = [
        "lm_head",
        "model.embed_tokens",
        "model.rotary_emb",
        "model.norm",
        *(f"model.layers.{n}" for n in range(4)),
    ]
    hooked = dispatch_model(tiny_model(family), dict.fromkeys(parts, "cpu"), main_device="cpu", force_hooks=True)
    assert relative_error(captured(hooked), plain_pass(tiny_model(family), TOKENS)[0]) < 1e-4
