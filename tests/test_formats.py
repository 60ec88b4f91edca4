"""What format 1 stored must stay readable. Never make these fixtures again: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest

from agents.errors import UserError
from harness import CausalResult, Run, load_dataset, summarize, summarize_replay
from harness.studies.claims.banks import ClaimFile
from harness.studies.claims.results import ClaimResult
from probing.claims.ledger import Ledger
from probing.errors import Refusal
from probing.guard.gate import Gate
from probing.probe import Probe

STORED = Path(__file__).parent / "fixtures" / "v1"


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(STORED, tmp_path / "v1")


def test_a_run_and_its_replay(v1):
    correct = summarize(v1 / "run").labels["correct"]
    assert (correct.true, correct.false) == (1, 1)
    for run in (Run(v1 / "run"), Run(v1 / "replay")):
        assert run.ids() == list(run.manifest.plan) and all(map(run.whole_trace, run.ids()))
    assert load_dataset(v1 / "run").environment["dtype"] == "float32"
    assert [dose.alpha for dose in summarize_replay(v1 / "replay").doses] == [2]


def test_a_probe_its_guard_and_its_causal_result(v1):
    assert Probe.load(v1 / "probe").site == Gate.load(v1 / "guard").deciding.site == (1, "pre_tool")
    assert Gate.load(v1 / "guard").policy.skip_below == 0.25
    assert CausalResult.load(v1 / "causal").label == "correct"


def test_a_claim_its_ledger_and_its_card(v1):
    assert ClaimFile.read(v1 / "claim/band.toml").claim.name == "band"
    assert [event.event for event in Ledger(v1 / "claim/ledger").events()] == ["registered", "started", "finished"]
    assert ClaimResult.model_validate_json((v1 / "claim/ledger/atlas/band/v1.json").read_bytes()).level == 2


@pytest.mark.parametrize(
    ("folder", "read"),
    [
        ("run", summarize),
        ("probe", Probe.load),
        ("guard", Gate.load),
        ("causal", CausalResult.load),
        ("claim/ledger", lambda path: Ledger(path).events()),
    ],
)
@pytest.mark.parametrize("newer", [True, False])
def test_a_newer_or_damaged_file_is_named(v1, folder, read, newer):
    for file in (v1 / folder).glob("*.json"):
        if "format_version" in (values := json.loads(file.read_text())):
            file.write_text(json.dumps(values | {"format_version": 2}) if newer else file.read_text()[:20])
    with pytest.raises((UserError, Refusal), match=folder):
        read(v1 / folder)
