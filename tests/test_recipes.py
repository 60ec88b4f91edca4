import tomllib
from pathlib import Path

import pytest

from harness.common.records import validated
from harness.runs.settings import RunSettings
from harness.steering.causal.settings import CausalSettings
from harness.studies.settings import MemoryStudySettings
from probing import ProbeSettings
from tasks.swebench_pro.settings import SWEBenchSettings

RECORDS = {"agent": RunSettings, "memory": MemoryStudySettings, "probe": ProbeSettings, "causal": CausalSettings}
RECIPES = Path(__file__).parents[1] / "scripts" / "recipes"
FILES = sorted([*RECIPES.glob("paper1/*/*.toml"), *RECIPES.glob("hotpot/*.toml")])


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_recipes_settings_are_those_of_its_command(path):
    values = tomllib.loads(path.read_text()) | ({"probe": "folder"} if path.stem == "causal" else {})
    assert validated(RECORDS[path.stem], values, str(path)).model_fields_set == values.keys()
    if "task" in values:
        assert validated(SWEBenchSettings, values["task"], str(path)).sample == 54
