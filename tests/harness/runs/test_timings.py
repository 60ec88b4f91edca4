import json
import time

import pytest

from agents.errors import UserError
from harness import Run, run_task, summarize
from harness.report.pages.runs import run_section
from tests.harness.doubling import Doubling


def test_throughput_adds_up_over_the_invocations_that_rolled_out(tmp_path, settings):
    started = time.monotonic()
    for limit in (1, 3, 3):
        summary = run_task(Doubling(), tmp_path, settings(limit=limit, agent="model", max_turns=2, max_new_tokens=4))
    found, run = summary.throughput, Run(tmp_path)
    assert [each["traces"] for each in json.loads((tmp_path / "timings.json").read_text())["invocations"]] == [1, 2]
    assert found.sampled_tokens == sum(turn.end - turn.start for stored in run.traces() for turn in stored.trace.turns)
    assert 0 < found.seconds < time.monotonic() - started
    assert f"{3 * 3600 / found.seconds:,.1f} traces an hour" in str(summary)
    assert "sampled tokens a second" in run_section("run", run).tiles


def test_forced_replies_are_not_sampled_and_the_file_is_optional(tmp_path, settings):
    assert list(run_task(Doubling(), tmp_path, settings(limit=1)).throughput.rates) == ["traces an hour"]
    (tmp_path / "timings.json").write_text("{")
    with pytest.raises(UserError, match="may be deleted"):
        summarize(tmp_path)
    (tmp_path / "timings.json").unlink()
    assert summarize(tmp_path).throughput is None
