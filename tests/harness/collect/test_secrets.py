import json
import shutil

import pytest

from agents.errors import UserError
from harness import run_task
from tests.claim_files import write_claim
from tests.harness.doubling import Doubling


def test_tokens_of_the_environment_reach_no_file_of_a_run(tmp_path, settings, monkeypatch):
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "RAY_AUTH_TOKEN"):
        monkeypatch.setenv(name, "planted-secret")
    run_task(Doubling(broken_tools={1}), tmp_path, settings(limit=2))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"errors", "traces"} <= {path.parent.name for path in files}
    assert not [path for path in files if b"planted-secret" in path.read_bytes()]


def test_a_models_own_code_does_not_run_unasked(tmp_path, settings, model_folder):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(own))
    with pytest.raises(UserError, match=r"remote.code"):
        run_task(Doubling(), tmp_path / "run", settings(model=str(folder)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "command",
    [
        "audit run",
        "recapture run --layers 0",
        "replay run --kind random_dense --layer 1 --position pre_tool --alpha 1 --out replay",
        "causal run --kind random_dense --layer 1 --position pre_tool --out causal",
        "claim register band.toml",
        "claim test band.toml",
    ],
)
@pytest.mark.parametrize("trusted", [False, True])
def test_a_runs_folder_names_its_revision_but_cannot_ask_for_trust(run_path, cli, monkeypatch, command, trusted):
    monkeypatch.chdir(run_path.parent)
    manifest = json.loads((run_path / "manifest.json").read_text()) | {"revision": "pinned"}
    manifest["settings"] |= {"trust_remote_code": True, "revision": "main"}
    (run_path / "manifest.json").write_text(json.dumps(manifest))
    write_claim(run_path.parent, bank={"run": "run", "alternative": "finish"})
    asked = []

    def load(name, **options):
        asked.append(options)
        raise OSError("not loaded")

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", load)
    assert "not loaded" in cli(*command.split(), *["--trust-remote-code"] * trusted, code=2)
    assert asked == [{"revision": "pinned", "trust_remote_code": trusted}]
