"""Served conversations as traces, against plain forward passes with hooks."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from safetensors.numpy import save_file

from agents.errors import UserError
from harness import AuditSettings, Run, audit_run, compare_runs, label_run, load_dataset, run_task, summarize
from probing import Probe
from tests.harness.directions import UNIT, VECTOR
from tests.harness.faults import Tally
from tests.harness.served import CALLING, TOOLS, carried_on, question, server_on
from tests.plain import assert_captures, plain_pass


def assert_exact(server, edits=lambda stored: ()):
    run = Run(server.path)
    for stored in run.traces():
        residuals, logprobs = plain_pass(server.model.engine.stock_model, stored.trace.token_ids, edits(stored))
        assert_captures(run, stored, residuals)
        for turn in stored.trace.turns:
            expected = [logprobs[n - 1, stored.trace.token_ids[n]] for n in range(turn.start, turn.end)]
            np.testing.assert_allclose(run.confidence(stored.id).logprobs[turn.start : turn.end], expected, atol=1e-3)


def until(condition):
    while not condition():
        time.sleep(0.01)


@pytest.mark.parametrize("alpha", [0, 3])
def test_a_conversation_is_one_trace_and_no_token_is_computed_twice(serve, direction, alpha):
    steering = {"direction": direction, "steer_layer": 1, "alpha": alpha} if alpha else {}
    with serve(**steering, positions=("last_prompt", "pre_tool", "think_end", "turn_end", "reply_mean")) as server:
        responses, _ = server.talk(3)
    [stored] = Run(server.path).traces()
    turns, stats = stored.trace.turns, server.model.engine.stats
    assert all(
        turn.reasoning == response.choices[0].message.reasoning_content
        for turn, response in zip(turns, responses, strict=True)
    )
    assert [turn.actions[0].result and turn.actions[0].result.output for turn in turns] == ["ok", "ok", None]
    assert 0 < stats["computed_tokens"] <= len(stored.trace.token_ids)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in responses[1:]] == [turns[0].end, turns[1].end]
    assert [each.usage.total_tokens for each in responses] == [turn.end for turn in turns]
    assert_exact(server, lambda _: [(1, slice(turns[0].start - 1, None), lambda _, rows: rows + alpha * UNIT)])
    assert audit_run(server.path).sound


def test_it_gives_the_tokens_that_run_gives(serve, settings, tmp_path):
    run_task(Tally(2), tmp_path / "own", settings(agent="model", constrain=True, max_turns=3, max_new_tokens=90))
    with serve() as server:
        messages, total = question(), 0
        for number in (1, 2, 3):
            response = server.ask(messages, **CALLING, metadata={"instance_id": "1"})
            total += json.loads(response.choices[0].message.tool_calls[0].function.arguments)["n"]
            messages = carried_on(messages, response, f"{total} after {number}")
    served = server.trace(response)
    own = Run(tmp_path / "own").trace(served.id).trace
    assert (served.trace.token_ids, served.trace.marks) == (own.token_ids, own.marks)


def test_a_reply_may_come_back_in_any_spelling_but_not_edited(serve):
    with serve() as server:
        [first], (asked, reply, result) = server.talk(1)
        thought, [call] = first.choices[0].message.reasoning_content, reply["tool_calls"]
        number = json.loads(call["function"]["arguments"])["n"]

        def with_arguments(text):
            return {"tool_calls": [{"id": "x", "type": "function", "function": {"name": "add", "arguments": text}}]}

        def is_recognised(change):
            about = server.ask([asked, reply | change, result], tools=TOOLS, max_tokens=1).rollprobe
            assert about["instance_id"] == first.rollprobe["instance_id"] and about["turn"] != about["retokenised"]
            return not about["retokenised"]

        same = [{"reasoning_content": thought}, {"content": f"<think>\n{thought}\n</think>\n"}, {"content": []}]
        assert all(map(is_recognised, [*same, with_arguments(f'{{ "n" :{number}.0 }}')]))
        edited = [{"reasoning_content": "Other."}, {"content": "More."}, with_arguments(f'{{"n": {number + 1}}}')]
        assert not any(map(is_recognised, edited))
    rows = load_dataset(server.path).rows.to_pylist()
    assert len({row["trace_id"] for row in rows if row["retokenised"]}) == 3
    assert "3 traces began with replies" in str(summarize(server.path))
    assert_exact(server)


def test_a_late_system_message_goes_on_with_its_conversation(serve):
    with serve() as server:
        [first], messages = server.talk(1)
        second = server.ask([*messages, {"role": "developer", "content": "Be brief."}], tools=TOOLS, max_tokens=1)
    stored = server.trace(second)
    assert stored.id == first.rollprobe["trace_id"]
    assert "<|im_start|>user\nBe brief.<|im_end|>" in server.model.codec.decode(stored.trace.token_ids)


def test_equal_openings_are_attempts_and_a_retry_forks(serve, tmp_path):
    with serve() as server:
        broken = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}
        with pytest.raises(openai.BadRequestError, match="needs `arguments` as a JSON object"):
            server.ask([*question(), broken], max_tokens=1)
        [first], messages = server.talk(1)
        [other], _ = server.talk(1)
        given_up, retried = server.ask(messages, **CALLING), server.ask(messages, **CALLING)
        last = server.ask(carried_on(messages, retried), **CALLING)
        early_branch = server.ask(carried_on(question(), other, "else"), **CALLING)
    assert [(each.rollprobe["attempt"], each.rollprobe["turn"]) for each in (other, retried, last)] == [
        (1, 0),
        (0, 1),
        (0, 2),
    ]
    parent, fork = server.trace(given_up), server.trace(last)
    assert (parent.id, fork.served.parent_id, fork.served.shared_turns) == (first.rollprobe["trace_id"], parent.id, 1)
    assert fork.trace.turns[0] == parent.trace.turns[0] and fork.trace.turns[1] != parent.trace.turns[1]
    assert retried.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert server.trace(early_branch).id == other.rollprobe["trace_id"]
    assert_exact(server)
    (tmp_path / "outcomes.csv").write_text(f"instance_id,attempt,won\n{parent.instance_id},0,yes")
    label_run(server.path, tmp_path / "outcomes.csv")
    assert [Run(server.path).labels(each.id).merged.get("won") for each in (parent, fork)] == [None, True]
    assert compare_runs(server.path, server.path).measures["turns"].a == (3 + 2) / 2


def test_requests_choose_their_direction_and_alpha(serve, direction, tmp_path):
    save_file({"direction": VECTOR[::-1].copy()}, tmp_path / "other")
    doses = [{}, {"alpha": "0"}, {"direction": "other", "alpha": "-2"}, {"direction": "other", "alpha": "-2"}]
    loaded = {"direction": direction, "directions": {"other": tmp_path / "other"}, "steer_layer": 1, "alpha": 3}
    with serve(**loaded) as server:
        histories = [question()]
        for dose in doses:
            histories.append(carried_on(histories[-1], response := server.ask(histories[-1], **CALLING, metadata=dose)))
            assert response.usage.prompt_tokens_details.cached_tokens or len(histories) == 2
        branch = server.ask(histories[1], **CALLING, extra_headers={"X-Rollprobe-Alpha": "1"})
        with pytest.raises(openai.BadRequestError, match="there are: default, other"):
            server.ask(question(), metadata={"direction": str(direction), "alpha": "1"})

    def edits(stored):
        steps = [3 * UNIT, UNIT] if stored.served.parent_id else [3 * UNIT, 0, *[-2 * UNIT.flip(0)] * 2]
        starts = [turn.start - 1 for turn in stored.trace.turns]
        spans = map(slice, starts, [*starts[1:], None])
        return [(1, span, lambda _, rows, step=step: rows + step) for span, step in zip(spans, steps, strict=True)]

    assert (branch.rollprobe["direction"], branch.rollprobe["alpha"]) == ("default", 1)
    assert_exact(server, edits)
    assert audit_run(server.path).sound


@pytest.mark.parametrize("limits", [{"memory_gb": 2e-3}, {"memory_gb": 2e-3, "swap_gb": 1e-3}, {"max_idle": 0}])
def test_idle_conversations_are_evicted_and_come_back(serve, direction, monkeypatch, limits):
    monkeypatch.setattr("harness.collect.serve.states.IDLE_SECONDS", 0.05)
    steering = {"direction": direction, "steer_layer": 1, "alpha": 3}
    with serve(loaded=None, **limits, **steering, max_sequences=2) as server, ThreadPoolExecutor(6) as clients:
        histories = [messages for _, messages in clients.map(lambda n: server.talk(1, question(f"{n}?")), range(6))]
        until(lambda: not Run(server.path).open_files)
        assert len(Run(server.path).ids()) == 6
        list(clients.map(lambda messages: server.talk(2, messages), histories))
    assert [len(stored.trace.turns) for stored in Run(server.path).traces()] == [3] * 6
    assert server.model.engine.stats["evictions"] or "max_idle" in limits
    assert_exact(server, lambda stored: [(1, slice(stored.trace.turns[0].start - 1, None), lambda _, r: r + 3 * UNIT)])


def test_a_client_that_leaves_frees_its_sequence_and_loses_no_turn(serve):
    with serve(loaded=None) as server:
        engine, (_, messages) = server.model.engine, server.talk(1)
        with server.ask(messages, tools=TOOLS, stream=True, temperature=0, max_tokens=30_000) as stream:
            next(stream)
        until(lambda: not engine._open)
        assert len(engine.scheduler._resident) == 1 and engine.stats["sampled_tokens"] < 30_000
        again = server.ask(messages, **CALLING)
    assert Run(server.path).ids() == [again.rollprobe["trace_id"]] and again.rollprobe["turn"] == 1
    assert_exact(server)


def test_a_turn_that_cannot_be_written_is_not_answered(serve, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with serve() as server:
        _, messages = server.talk(1)
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="No space left"):
            patch.setattr("harness.runs.journal.os.fsync", full)
            server.talk(1, messages)
        server.talk(2, messages)
    assert [len(stored.trace.turns) for stored in Run(server.path).traces()] == [3]
    assert_exact(server)


def test_after_sigkill_the_same_command_goes_on(serve, model_folder, tmp_path, cli):
    command = [Path(sys.executable).with_name("rollprobe"), "serve", "--model", model_folder, "--layers", "1,3"]
    flags = ["--device", "cpu", "--port", "0", "--out", tmp_path / "run"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            ask, messages = openai.OpenAI(base_url=url, api_key="-").chat.completions.create, question()
            for _ in range(2):
                messages = carried_on(messages, ask(model=model_folder, messages=messages, **CALLING))
        finally:
            process.send_signal(signal.SIGKILL)
    [journal] = Run(tmp_path / "run").open_files
    journal.write_bytes(journal.read_bytes() + b"\0\0\0\0\0\0\1\0half a turn")
    assert "not stored yet" in str(audit_run(tmp_path / "run", AuditSettings(sample=0)))
    assert "not stored yet" in cli("recapture", tmp_path / "run", "--layers", "0", code=2)
    with pytest.raises(UserError, match="temperature was"), serve(temperature=0.5):
        pass
    with serve() as server:
        [response], _ = server.talk(1, messages)
    assert response.rollprobe["turn"] == 2 and len(Run(server.path).ids()) == 1
    assert_exact(server)


def test_a_served_run_is_probed_replayed_reported_and_guards_the_next(serve, cli, tmp_path, model_folder):
    with serve(positions=("last_prompt", "pre_tool")) as server, ThreadPoolExecutor(12) as clients:
        list(
            clients.map(
                lambda n: server.talk(1, question(f"{['Cats', 'Boats'][n % 2]} {n}?"), temperature=0.7), range(24)
            )
        )
    label_run(run := server.path, lambda stored: {"cats": "Cats" in stored.trace.messages[0]["content"]})
    quick = ["--k", "5", "--draws", "2", "--permutations", "19", "--positions", "last_prompt"]
    cli("probe", run, "--label", "cats", *quick, "--out", probe := tmp_path / "probe")
    cli("replay", run, "--probe", probe, "--alpha", "0", "--limit", "2", "--out", tmp_path / "arms")
    assert [arm.replay.follows_parent for arm in Run(tmp_path / "arms").traces()] == [True, True]
    cli("report", run, probe, "--out", tmp_path / "report.html")
    assert "served conversations" in (tmp_path / "report.html").read_text()
    for format in ("parquet", "atif"):
        cli("export", run, "--format", format, "--out", tmp_path / format)
    cli("recapture", run, "--layers", "2")
    assert audit_run(run, AuditSettings(sample=1)).sound

    stopping = {"guard": str(probe), "guard_mode": "stop", "skip_below": 1, "escalate_below": 1, "probe": probe}
    with server_on(tmp_path / "guarded", model_folder, server.model, **stopping) as server:
        [response], messages = server.talk(1, question("Boats 1?"))
        with pytest.raises(openai.BadRequestError, match="the guard stopped"):
            server.talk(1, messages)
    stored, saved = server.trace(response), Probe.load(probe)
    score = saved.score(Run(server.path).vectors(stored.id, saved.site.layer, [stored.trace.turns[0].start - 1]), [0])
    assert list(response.rollprobe["scores"].values()) == pytest.approx([score, score])
    assert (response.rollprobe["action"], stored.trace.stop_reason) == ("skip", "guard")
