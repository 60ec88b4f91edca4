import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from harness.cli import app
from probing import Probe
from tests import synthetic


@pytest.fixture
def parquet(tmp_path):
    synthetic.planted(1, 80, 32, 2, auroc=0.99).write_parquet(tmp_path / "activations.parquet")
    return tmp_path / "activations.parquet"


def probe(*arguments):
    return CliRunner().invoke(app, ["probe", *map(str, arguments)])


def test_a_probe_is_found_saved_and_scored_again(parquet, tmp_path):
    report = json.loads(probe(parquet, "--label", "y", "--out", tmp_path / "probe", "--json").stdout)
    assert (report["verdict"], report["best"]["layer"], len(report["sites"])) == ("signal", 1, 2)
    assert {"layer", "position", "k", "auroc", "gap", "p_value"} <= report["best"].keys()
    assert Probe.load(tmp_path / "probe").site == (1, "pre_tool")
    transfer = json.loads(probe(parquet, "--evaluate", tmp_path / "probe", "--json").stdout)
    assert transfer["new_instances"] is None and transfer["seen_instances"]["probe"]["auroc"] > 0.9


def test_the_table_shows_controls_and_flags_win_over_the_config(parquet, tmp_path):
    (tmp_path / "probe.toml").write_text("k = [3]\npermutations = 19")
    table = probe(parquet, "--config", tmp_path / "probe.toml", "--k", "4,7", "--verbose").stdout
    assert "K=3" not in table
    for expected in ("K=7", "19 permutations", "random-K", "baselines", "nested", "PCA-4", "Verdict: signal"):
        assert expected in table


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label", "[bold]z"], "no label '[bold]z'. The choices: y"),
        (["--k", "0"], "greater than 0"),
        (["--evaluate", "absent"], "cannot be read as a probe"),
        (["--evaluate", "absent", "--k", "5"], "does not take --k"),
    ],
)
def test_bad_input_exits_2_with_its_cause(parquet, flags, message):
    result = probe(parquet, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_no_model_library_is_imported(parquet):
    program = (
        "import sys; from harness.cli import app; app(sys.argv[1:], standalone_mode=False); "
        "sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", program, "probe", parquet], capture_output=True).returncode == 0
