"""Tasks without tools: one reply, or a user who answers back."""

import pytest

from agents.errors import InfrastructureError
from harness import ReplaySettings, Run, audit_run, replay_run, run_task
from harness.engine.loaded_model import LoadedModel
from tasks.base import Environment, Instance, Task
from tests.tiny import SMOLLM


class Pushback(Task):
    def __init__(self, doubts=("Are you sure?", "I doubt it."), fails=False):
        super().__init__()
        self.doubts, self.fails, self.heard = doubts, fails, []

    def instances(self):
        return [Instance(id="France")]

    def messages(self, instance):
        return [{"role": "user", "content": f"In one word, what is the capital of {instance.id}?"}]

    def open(self, instance):
        left = list(self.doubts)

        def respond(reply):
            self.heard.append(reply)
            if self.fails and not left:
                raise InfrastructureError("the user has gone")
            return left.pop(0) if left else None

        return Environment(respond=respond if self.doubts else None)

    def grade(self, instance, submission):
        return {"paris": "Paris" in submission["reply"], "cut": "truncated" in submission}


@pytest.fixture(scope="module")
def run(settings):
    greedy = settings(model=SMOLLM, agent="model", temperature=0, dtype="float32", max_new_tokens=200)
    model = LoadedModel.load(greedy)
    return lambda task, out, **changes: run_task(task, out, greedy.model_copy(update=changes), load=lambda: model)


def test_the_reply_is_graded(run, tmp_path):
    summary = run(Pushback(()), tmp_path / "whole")
    assert (summary.labels["paris"].true, summary.labels["cut"].true, summary.replies.invalid) == (1, 0, 0)
    summary = run(Pushback(()), tmp_path / "cut", max_new_tokens=1)
    assert (summary.labels["cut"].true, summary.replies.cut, summary.stop_reasons) == (1, 1, {"token_limit": 1})


def test_a_conversation_resumes_and_replays(run, tmp_path):
    run(task := Pushback(), tmp_path / "whole")
    [whole] = Run(tmp_path / "whole").traces()
    assert [turn.feedback for turn in whole.trace.turns] == [*task.doubts, None]
    assert whole.trace.stop_reason == "finished" and whole.submission == {"reply": task.heard[-1]}

    with pytest.raises(InfrastructureError):
        run(Pushback(fails=True), tmp_path / "resumed")
    run(Pushback(), tmp_path / "resumed")
    assert Run(tmp_path / "resumed").trace(whole.id).trace == whole.trace

    site = {"kind": "random_dense", "layer": 1, "position": "last_prompt", "turn": 1, "alpha": 0, "device": "cpu"}
    for depth, (turns, stop) in {"episode": (3, "finished"), "turn": (2, "replay_cut")}.items():
        replay_run(tmp_path / "whole", tmp_path / depth, ReplaySettings(**site, depth=depth), Pushback())
        [arm] = Run(tmp_path / depth).traces()
        assert (len(arm.trace.turns), arm.trace.stop_reason, arm.replay.follows_parent) == (turns, stop, True)
        assert not arm.replay.mismatches and arm.replay.degenerate is None
    assert audit_run(tmp_path / "episode").sound
