import json
import os
import shutil

import pytest

from agents.errors import UserError
from harness import run_task, write_report
from tests.claim_files import write_claim
from tests.harness.doubling import Doubling


def test_secrets_reach_no_file_no_report_and_no_log(tmp_path, settings, monkeypatch, caplog):
    class Leaky(Doubling):
        def grade(self, instance, submission):
            raise OSError(f"cannot reach https://me:planted-too@host.example/{os.environ['HF_TOKEN']}")

    monkeypatch.setenv("HF_TOKEN", "planted-secret")
    monkeypatch.setattr("harness.pipeline.retries.RETRY_PAUSES", (0,))
    summary = run_task(Leaky(), tmp_path, settings(limit=2))
    write_report(tmp_path, tmp_path / "report.html")
    texts = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] + [f"{summary}{caplog.text}".encode()]
    assert sum(b"host.example" in text for text in texts) == 4
    assert not any(b"planted-secret" in text or b"me:planted" in text for text in texts)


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
