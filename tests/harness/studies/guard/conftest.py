import pytest

from harness import load_dataset, run_task
from harness.studies.guard.canaries import anchored
from harness.studies.guard.guard import AgentProbeGuard
from harness.studies.settings import AssessSettings
from probing import ProbeSettings, analyse, train_probe
from tests.harness.studies.guard.loud import Loud


@pytest.fixture(scope="session")
def trained(tmp_path_factory, settings):
    """A run of 32 three-turn traces, and a probe of it at layer 1 for "the number is at least 10"."""
    folder = tmp_path_factory.mktemp("guard")
    run_task(Loud(Loud.Settings(count=32)), folder / "run", settings())
    dataset = load_dataset(folder / "run")
    site = ProbeSettings(label="size", threshold=10, layers=(1,), positions=("pre_tool",), k=(20,), permutations=19)
    anchored(train_probe(dataset, analyse(dataset, site)), dataset, folder / "run").save(folder / "probe")
    return folder


@pytest.fixture(scope="session")
def guard(trained, model_folder):
    return AgentProbeGuard.load(trained / "probe", AssessSettings(model=model_folder, device="cpu"))
