"""The commands end to end, on models whose mechanism is planted."""

import json
import random
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from harness.engine import Erase, load_model
from harness.engine.interventions import apply_terms
from harness.engine.scan import Scanner
from harness.engine.token_pairs import TokenPair
from harness.studies.claims.banks import ClaimFile
from harness.studies.claims.results import ClaimResult
from probing.claims.estimates import Estimation
from tasks.pairs import GENERATORS, neutral_text
from tests.claim_files import BAND, DOSE, write_claim
from tests.plain import plain_pass
from tests.tiny import CASE_FILES, tiny_model

WORDS = ["end", "yes", "no", *(f"w{number}" for number in range(61))]
PLANTED = {"bank": {"file": "bank1.jsonl"}, "estimation": {"file": "bank0.jsonl"}}


def plant(folder, used, **changes):
    """`yes` and `no` differ only along dimension 0, which no block reads or writes. Dimension 1 is a constant.

    Either the head reads dimension 0 to predict `end` and `yes`, or it prefers `yes` outright and never reads it.
    """
    model = tiny_model("llama", len(WORDS), **changes)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    embedding.mul_(10)[:, :2] = torch.tensor([0.0, 2.0])
    embedding[2] = embedding[1]
    embedding[1:3, 0] = torch.tensor([2.0, -2.0])
    for name, weight in model.model.layers.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.mul_(0.1)[:2] = 0
        elif "proj" in name:
            weight[:, :2] = 0
    head.mul_(0.1)[:, :2] = 0
    head[2] = head[1]
    if used:
        head[:3, 0] = torch.tensor([2.0, 1.5, -1.5])
    else:
        head[1, 1] = 2.0
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plant(tmp_path / "model", used=True)
    for seed in range(3):
        rng = random.Random(seed)
        stems = [" ".join(rng.sample(WORDS[3:], 4)) for _ in range(32)]
        rows = [{"good": f"{stem} yes end", "bad": f"{stem} no end"} for stem in stems]
        Path(f"bank{seed}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


def test_the_gate_passes_a_planted_cause_and_refuses_a_decodable_but_unused_direction(folder, cli):
    plant(folder / "unused", used=False, num_hidden_layers=6)
    erase = {"sources": ["A", "B"], "methods": ["mean_difference", "leace"]}
    claim = write_claim(folder, **PLANTED, experiment={"erase": erase})
    cli("claim", "register", claim)

    failed = cli("claim", "test", claim, "--model", "unused", "--json", code=1)
    assert {check["criterion"] for check in failed["checks"] if not check["passed"]} == {"band_damage"}
    assert failed["level"] is None and not Path("ledger/atlas").exists()
    passed = cli("claim", "test", claim, "--json")
    assert (passed["level"], passed["card"]) == (2, "atlas/band/v1.json")
    assert ClaimResult.model_validate_json(Path("ledger", passed["card"]).read_bytes()).provenance.earlier_attempts == 1
    assert cli("claim", "test", claim, "--dtype", "bfloat16", "--json")["card"] == "atlas/band/v2.json"

    mapped = {"experiment": {"erase": {}}, "criteria": [{"kind": "map_correlation", "at_least": 0.4}], "level": 0}
    cli("claim", "register", claim := write_claim(folder, **PLANTED, **mapped, name="map"))
    assert (
        min(cli("claim", "test", claim, "--model", "unused", "--json", code=1)["evidence"]["probe_map"]["real"]) > 0.95
    )

    Path("ledger", passed["card"]).write_text("{}")
    assert "v1.json is missing or was changed" in cli("claim", "ledger", code=2)


def test_level_3_is_granted_only_on_top_of_level_2(folder, cli):
    dose = {"experiment": {"dose": {"layers": [1], "sources": ["A", "B"]}}, "criteria": DOSE}
    second = PLANTED | dose | {"bank": {"file": "bank2.jsonl"}, "seed": 2, "level": 3, "builds_on": "band"}
    band, handle = write_claim(folder, **PLANTED), write_claim(folder, **second, name="handle")
    for claim in (band, handle):
        cli("claim", "register", claim)
    assert "band has no result on this model" in cli("claim", "test", handle, code=2)
    cli("claim", "test", band)
    assert cli("claim", "test", handle, "--json")["level"] == 3

    write_claim(folder, **PLANTED, criteria=[BAND | {"at_least": 9}])
    for claim in (band, handle):
        cli("claim", "register", claim, "--ledger", "lost")
        checks = cli("claim", "test", claim, "--ledger", "lost", "--json", code=1)["checks"]
    assert {check["criterion"] for check in checks if not check["passed"]} == {"level"}


def test_unregistered_and_edited_claims_are_refused_before_a_model_loads(folder, cli, no_model):
    claim = write_claim(folder, **PLANTED)
    assert "not registered" in cli("claim", "test", claim, code=2)
    frozen = cli("claim", "register", claim, "--json")
    claim.write_text("# A comment.\n" + claim.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert cli("claim", "register", claim, "--json") == frozen
    write_claim(folder, **PLANTED, criteria=[BAND | {"at_least": 0.1}])
    assert "edited since it was registered (criteria)" in cli("claim", "test", claim, code=2)
    assert "frozen to other contents" in cli("claim", "register", claim, code=2)
    write_claim(folder, **PLANTED)
    Path("bank1.jsonl").write_text(Path("bank2.jsonl").read_text())
    assert "the contents of a bank" in cli("claim", "test", claim, code=2)
    assert cli("claim", "ledger").count("refused") == 4
    leaky = write_claim(folder, **PLANTED | {"bank": PLANTED["estimation"]}, name="leaky")
    assert "has 0 pairs" in cli("claim", "register", leaky, code=2)


def test_a_correlation_over_too_few_layers_spends_nothing(folder, cli):
    mapped = {"experiment": {"erase": {"band": [0, 2]}}, "criteria": [{"kind": "map_correlation", "at_least": 0.4}]}
    cli("claim", "register", claim := write_claim(folder, **PLANTED, **mapped, level=1))
    assert "needs at least 6" in cli("claim", "test", claim, code=2)
    assert cli("claim", "ledger", "--json")["untested"] == ["band"]


def test_an_interrupted_attempt_stays_in_the_ledger(folder, cli, monkeypatch):
    cli("claim", "register", claim := write_claim(folder, **PLANTED))

    def interrupt(*_):
        assert [each["outcome"] for each in cli("claim", "ledger", "--json")["attempts"]] == ["unfinished"]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Scanner, "residuals", interrupt)
        cli("claim", "test", claim, code=130)
    cli("claim", "test", claim)
    assert [each["outcome"] for each in cli("claim", "ledger", "--json")["attempts"]] == ["interrupted", "passed"]


def test_a_stored_result_keeps_its_figures_and_names_its_rule(tmp_path, cli):
    folder = shutil.copytree(CASE_FILES.parent / "v1/claim", tmp_path / "claim")
    plant(folder / "model", used=True)
    ledger, card = folder / "ledger", folder / "ledger/atlas/band/v1.json"
    before = card.read_bytes()
    assert "first token not scored" in str(ClaimResult.model_validate_json(before))
    made = cli("claim", "test", folder / "band.toml", "--ledger", ledger, "--json")["provenance"]
    assert (made["margin_rule"], made["start_token"], card.read_bytes()) == ("every_token", "end", before)
    attempts = cli("claim", "ledger", "--ledger", ledger, "--json")["attempts"]
    assert [each["margin_rule"] for each in attempts] == ["after_first_token", "every_token"]


def plain_total(model, ids, edits=()):
    logprobs = plain_pass(model, ids, edits)[1]
    return sum(float(logprobs[at - 1, ids[at]]) for at in range(1, len(ids)))


def test_evidence_equals_a_computation_by_hand(folder, cli):
    tiny_model("qwen3", len(WORDS), num_hidden_layers=6).save_pretrained("model")
    experiment = {"skip": {"count": 2, "random": 10}, "erase": {"band": [2, 2]}, "dose": {"layers": [2]}}
    claim = write_claim(folder, **PLANTED, level=0, experiment=experiment, criteria=[BAND | {"band": [2, 2]}])
    cli("claim", "register", claim)
    found = cli("claim", "test", claim, "--json", code=1)["evidence"]

    model, tokenizer, file = load_model("model"), AutoTokenizer.from_pretrained("model"), ClaimFile.read(claim)

    def encode(text):
        return [tokenizer.eos_token_id, *tokenizer.encode(text)]

    def margin(*edits):
        return np.mean(
            [plain_total(model, encode(p.good), edits) - plain_total(model, encode(p.bad), edits) for p in file.bank]
        )

    chosen = Estimation(np.zeros((1, 1, 1)), [], [pair.group for pair in file.estimation], 1).pairs_of("A")
    good, bad = (
        torch.cat([plain_pass(model, encode(getattr(file.estimation[n], side)))[0][1:, 2] for n in chosen])
        for side in ("good", "bad")
    )
    tokens, unit = torch.cat([good, bad]), torch.nn.functional.normalize(good.mean(0) - bad.mean(0), dim=0)
    baseline, sigma = margin(), (tokens @ unit).std(correction=0)
    erased = margin((2, slice(1, None), lambda x, h: h - ((h - tokens.mean(0)) @ unit)[:, None] * unit))
    dosed = margin((2, slice(1, None), lambda x, h: h - 2 * sigma * unit))
    top, profile = found["skip"]["top"], found["erase"]["profiles"][0]
    skips = [(layer, slice(None), lambda x, h: x) for layer in top["layers"]]
    neutral = [encode(text) for text in neutral_text()]
    worse = sum(plain_total(model, ids) - plain_total(model, ids, skips) for ids in neutral)

    assert found["baseline"]["mean"] == pytest.approx(baseline, abs=1e-4)
    assert profile["damage"] == pytest.approx([baseline - erased], abs=1e-4)
    assert profile["specific"][0] == pytest.approx(profile["damage"][0] - np.mean(found["erase"]["random_damage"]))
    assert found["dose"][0]["curves"][0]["margins"][0]["mean"] == pytest.approx(dosed, abs=1e-4)
    assert top["damage"] == pytest.approx(baseline - margin(*skips), abs=1e-4)
    assert top["nll_damage"] == pytest.approx(worse / sum(len(ids) - 1 for ids in neutral), abs=1e-4)
    selectivity = np.array(found["probe_map"]["selectivity"])
    assert sorted(selectivity[top["layers"]]) == sorted(selectivity)[-2:]
    layers = ",".join(map(str, top["layers"]))
    scores = cli("pairs", "bank1.jsonl", "--model", "model", "--skip-layers", layers, "--json")
    assert scores["margin"] == pytest.approx(baseline - top["damage"], abs=1e-4)


def test_after_leace_the_class_means_are_equal():
    bank, words = list(islice(GENERATORS["agreement"](0), 40)), {}
    texts = [[tuple(words.setdefault(w, len(words)) for w in text.split()) for text in (p.good, p.bad)] for p in bank]
    states = Scanner(tiny_model("llama")).residuals([TokenPair(*pair) for pair in texts], [2])
    estimation = Estimation(states.values_LRD, states.rows, [pair.group for pair in bank], 0)
    tokens, good = map(torch.from_numpy, estimation.tokens(0, "A"))
    erased = apply_terms(tokens.float(), tokens.float(), Erase(2, *estimation.leace(0, "A")).terms(64))[0]
    before, after = ((x[good].mean(0) - x[~good].mean(0)).norm() for x in (tokens, erased))
    assert after < 1e-4 * before


def test_leace_changes_tokens_as_little_as_its_definition_by_whitening():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40_000, 6)) @ rng.normal(size=(6, 6)) + np.arange(40_000)[:, None] // 10 % 2
    estimation = Estimation(values[None], list(np.arange(40_000).reshape(-1, 2, 10)), list(map(str, range(2000))), 0)
    tokens, good = estimation.tokens(0, "A")
    root = sqrtm(np.cov(tokens.T))
    concept = np.linalg.solve(root, np.cov(tokens.T, good)[:-1, -1:])
    direction, _, reader = estimation.leace(0, "A")
    expected = root @ concept @ np.linalg.pinv(concept) @ np.linalg.inv(root)
    np.testing.assert_allclose(np.outer(direction, reader), expected, atol=0.02)


def test_the_recipe_holds_six_valid_claims_with_fresh_replications():
    files = [
        ClaimFile.read(path) for path in sorted((Path(__file__).parents[4] / "scripts/recipes/paper2").glob("*.toml"))
    ]
    assert [file.claim.level for file in files] == [1, 1, 1, 2, 3, 3]
    for number, file in enumerate(files[3:], 3):
        assert all(
            set(file.bank).isdisjoint(other.bank) and file.claim.seed != other.claim.seed for other in files[:number]
        )
