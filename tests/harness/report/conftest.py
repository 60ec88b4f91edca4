import shutil

import pytest
from typer.testing import CliRunner

from harness import run_task
from harness.cli import app
from tests.claim_files import BAND, DOSE, write_claim
from tests.harness.doubling import Doubling
from tests.harness.report.pages import chromium


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH; see .ci/browser.sh")
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def study(tmp_path_factory, settings, model_folder):
    """A run and one result of each kind, each made by its own command on a tiny model."""
    folder = tmp_path_factory.mktemp("report") / "study"
    run, probe, ledger = folder / "run", folder / "probe", ("--ledger", folder / "ledger")
    run_task(Doubling(Doubling.Settings(count=12)), run, settings(max_turns=3))
    experiment = {"erase": {"sources": ["A"]}, "dose": {"layers": [1], "sources": ["A"]}}
    claim = write_claim(folder, model=str(model_folder), level=1, experiment=experiment, criteria=[BAND, *DOSE])
    sweep = ("--alpha", "0.5,1.5", "--limit", 1, "--max-new-tokens", 4)
    for command in (
        ("probe", run, "--label", "correct", "--k", "2,5", "--permutations", 19, "--out", probe),
        ("causal", run, "--probe", probe, *sweep, "--out", folder / "causal"),
        ("explain", run, "--probe", probe, "--limit", 2, "--out", folder / "explain"),
        ("guard", probe, "--run", run, "--skip-below", 0.4, "--out", folder / "guard"),
        ("claim", "register", claim, *ledger),
        ("claim", "test", claim, *ledger),
        ("claim", "record", folder / "causal", *ledger),
    ):
        result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
        assert result.exit_code in (0, 1), result.output
    return folder
