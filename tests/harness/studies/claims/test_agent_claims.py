"""Claims about agents: decision points as pairs, and the verdicts of `causal`."""

import json

import pytest

from harness import CausalResult, load_dataset, run_task
from harness.engine.loaded_model import load_codec
from harness.runs.store import Run
from harness.studies.claims.banks import ClaimFile
from harness.studies.claims.decisions import decision_pairs
from probing import ProbeSettings, analyse, train_probe
from tests.claim_files import BAND, write_claim
from tests.harness.doubling import Doubling
from tests.harness.steering.causal.test_verdicts import constructed, lever  # noqa: F401
from tests.tiny import save_tiny_model


def test_a_decision_pair_is_the_trace_itself_against_another_tool(finished_run, settings):
    codec, traces = load_codec(settings()), [stored.trace for stored in Run(finished_run).traces()]
    pairs = list(decision_pairs(finished_run, "finish", window=3))
    assert len(pairs) == 2 * len(traces)
    for pair, trace in zip(pairs, (trace for trace in traces for _ in range(2)), strict=True):
        assert trace.token_ids[: len(pair.context + pair.good)] == pair.context + pair.good
        assert len(pair.context) + 3 in [mark.token_index for mark in trace.marks if mark.position == "pre_tool"]
        assert [codec.decode(text[4:]) for text in (pair.good, pair.bad)] == [
            f"<tool_call>\n<function={name}>" for name in ("double", "finish")
        ]
    with pytest.raises(ValueError, match="its tools are double, finish"):
        next(decision_pairs(finished_run, "submit"))


def test_a_scripted_run_has_decisions_too(tmp_path, settings):
    (tmp_path / "calls.json").write_text(json.dumps([{"name": "double", "arguments": {"n": 1}}]))
    run_task(Doubling(), tmp_path / "run", settings(agent="scripted", script=tmp_path / "calls.json"))
    assert len(list(decision_pairs(tmp_path / "run", "finish"))) == 4


def test_a_claim_on_a_runs_decisions_holds_instances_out(tmp_path, settings, model_folder, cli):
    run_task(Doubling(Doubling.Settings(count=16)), tmp_path / "run", settings())
    source, ledger = {"run": "run", "alternative": "double"}, ("--ledger", tmp_path / "ledger")
    banks = {"bank": source, "estimation": source | {"size": 8}}
    claim = write_claim(
        tmp_path,
        **banks,
        model=model_folder,
        experiment={"erase": {"sources": ["A", "B"], "band": [2, 2]}},
        criteria=[BAND | {"band": [2, 2]}],
    )
    file = ClaimFile.read(claim)
    assert len({pair.group for pair in file.bank + file.estimation}) == 16
    cli("claim", "register", claim, *ledger)
    other = save_tiny_model(tmp_path / "other", template="qwen3")
    assert "another tokenizer" in cli("claim", "test", claim, *ledger, "--model", other, code=2)
    evidence = cli("claim", "test", claim, *ledger, "--json", code=1)["evidence"]
    assert len(evidence["groups"]) == 8 and all(evidence["erase"]["profiles"][0]["damage"])


def test_only_firm_verdicts_on_probes_with_a_signal_count_towards_survival(constructed, cli, tmp_path):  # noqa: F811
    run, ledger = constructed(lever, prompts=24), ("--ledger", tmp_path / "ledger")
    train_probe(load_dataset(run), analyse(load_dataset(run), ProbeSettings(k=(5,), permutations=19))).save(
        tmp_path / "p"
    )
    flags = ("--limit", 2, "--max-new-tokens", 1, "--device", "cpu", "--json")
    result = cli("causal", run, "--probe", tmp_path / "p", "--out", tmp_path / "causal", *flags)
    assert cli("claim", "record", tmp_path / "causal", *ledger, "--json")["survived"] is None

    def record(probe=(), **changes):
        moved = {"outcome_measured": True, "verdict": "lever", "moves_label": True}
        changed = result | moved | changes | {"probe": result["probe"] | {"verdict": "signal"} | dict(probe)}
        (tmp_path / "causal.json").write_text(json.dumps(changed))
        return cli("claim", "record", tmp_path / "causal.json", *ledger, "--json")["survived"]

    assert record({"verdict": "no_signal"}) is record({"layer": 1}) is record(label="other") is None
    assert record(outcome_measured=False) is record(moves_label=False) is None
    assert "label was measured too, and is not shown to move" in str(CausalResult.load(tmp_path / "causal.json").notes)
    assert record() is record() is record(alpha=0.5) is True
    assert record({"k": 10}, verdict="nonspecific") is False and record({"k": 10}) is True
    history = cli("claim", "ledger", *ledger, "--json")
    assert (len(history["attempts"]), history["survived"], history["correlational"]) == (10, 1, 2)
