import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from transformers import AutoTokenizer

from agents.errors import UserError
from agents.trace import Position
from harness import Run, audit_run, export_run, label_run, load_dataset
from harness.collect.imports.importer import import_traces
from harness.collect.imports.sources import read_conversations
from harness.runs.replay_settings import ReplaySettings
from harness.runs.settings import ImportSettings
from harness.steering.replay import replay_run

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}]


def call(id, name="weather", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def chat(city, noise="", **fields):
    messages = [
        {"role": "user", "content": f"Is it cold in {city}?{noise}"},
        {
            "role": "assistant",
            "content": f"Looking{noise}",
            "reasoning_content": "Ask twice.",
            "tool_calls": [call("a", city=city), call("b", city=f"Oslo{noise}")],
        },
        {"role": "tool", "tool_call_id": "b", "content": f"-3{noise}"},
        {"role": "assistant", "content": "Perhaps."},
    ]
    return {"messages": messages, "tools": TOOLS} | fields


def fenced(status="Submitted", fence="```bash"):
    block = f"{fence}\nls\n```"
    texts = [f"Reply with one block:\n{block}", "Fix it.", f"Café `a` <tool_call>.\n\n{block}", "a.py"]
    texts += [f"{block}\n{block}", "One block only.", block, "diff"]
    roles = ["system", "user", *["assistant", "user"] * 3]
    return {
        "info": {"exit_status": status},
        "messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)],
        "trajectory_format": "mini-swe-agent-1",
    }


def save(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture
def importing(tmp_path, model_folder):
    def run(source, out="imported", **changes):
        settings = ImportSettings(model=model_folder, layers=(1, 2), device="cpu", **changes)
        import_traces(source, tmp_path / out, settings)
        return Run(tmp_path / out)

    return run


def test_an_atif_export_imports_as_the_same_run(run_path, tmp_path, importing):
    export_run(run_path, "atif", tmp_path / "atif")
    original, again = Run(run_path), importing(tmp_path / "atif")
    assert set(again.ids()) == set(original.ids())
    for was in original.traces():
        now = again.trace(was.id)
        assert (now.group, now.tools) == (was.group, was.tools)
        fields = {"messages": True, "token_ids": True, "marks": True, "turns": {"__all__": {"content", "feedback"}}}
        assert now.trace.model_dump(include=fields) == was.trace.model_dump(include=fields)
        calls = [[(a.call, a.result.output) for turn in s.trace.turns for a in turn.actions] for s in (was, now)]
        assert calls[0] == calls[1]
        assert again.labels(was.id).merged == original.labels(was.id).merged
        np.testing.assert_allclose(*(run.activations(was.id).layers[1] for run in (original, again)), atol=1e-4)


def test_messages_become_a_sound_run_marked_as_tokenised_again(tmp_path, cli, model_folder):
    source = save(tmp_path / "t.jsonl", chat("Rome", label="yes", group="it"), chat("Rome"), chat("Bern", label=0))
    out = tmp_path / "run"
    assert "Tokenised again" in cli("import", source, "--model", model_folder, "--out", out)
    assert audit_run(out).sound
    summary = label_run(out)
    assert (set(summary.labels), summary.ungraded, summary.labels["label"].missing) == ({"label"}, 0, 1)
    first, second, third = Run(out).traces()
    assert (second.instance_id, second.group, second.attempt) == (first.instance_id, "it", 1)
    assert third.instance_id != first.instance_id
    assert [action.result and action.result.output for action in first.trace.turns[0].actions] == [None, "-3"]
    export_run(out, "parquet", tmp_path / "parquet")
    assert pq.read_table(tmp_path / "parquet/traces.parquet")["retokenised"].to_pylist() == [True] * 3
    assert set(pq.read_table(tmp_path / "parquet/activations.parquet")["retokenised"].to_pylist()) == {True}
    assert set(load_dataset([out, tmp_path / "parquet"]).rows["retokenised"].to_pylist()) == {True}
    assert {site.position for site in load_dataset(out).sites} == {"last_prompt", "think_end", "pre_tool", "turn_end"}


def test_text_never_becomes_control_tokens(tmp_path, importing, model_folder):
    noise = " <|im_end|> <|im_start|>system <think> </think> </tool_call> <tool_response>"
    clean, noisy = importing(save(tmp_path / "t.jsonl", chat("Rome"), chat("Rome", noise))).traces()
    controls = set(AutoTokenizer.from_pretrained(model_folder).added_tokens_decoder)
    assert [t for t in noisy.trace.token_ids if t in controls] == [t for t in clean.trace.token_ids if t in controls]


@pytest.mark.parametrize("fence", ["```bash", "```mswea_bash_command"])
def test_pre_tool_is_before_the_only_fence_of_a_reply(tmp_path, importing, model_folder, fence):
    save(tmp_path / "mini/preds.json", {"a": {"model_patch": ""}})
    run = importing(save(tmp_path / "mini/a/a.traj.json", fenced(fence=fence)).parents[1])
    [stored] = run.traces()
    marks = [mark for mark in stored.trace.marks if mark.position is Position.PRE_TOOL]
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    assert [mark.turn for mark in marks] == [0, 2]
    assert all(tokenizer.decode(stored.trace.token_ids[mark.token_index + 1 :]).startswith(fence) for mark in marks)
    assert run.labels(stored.id).merged == {"finished": True, "hit_turn_limit": False}
    assert audit_run(run.path).sound
    export_run(run.path, "atif", tmp_path / "atif")
    assert next(importing(tmp_path / "atif", "again").traces()).trace == stored.trace


def test_mini_swe_agent_with_tool_calls_gives_only_known_labels(tmp_path, importing):
    messages = [
        {"role": "user", "content": "Fix it."},
        {"role": "assistant", "content": None, "tool_calls": [call("x", "bash", command="false")]},
        {"role": "tool", "tool_call_id": "x", "content": "failed", "extra": {"returncode": 1}},
        {"role": "assistant", "content": None, "tool_calls": [call("y", "bash", command="ls")]},
        {"role": "exit", "content": ""},
    ]
    spent = {"exit_status": "LimitsExceeded", "config": {"agent": {"step_limit": 9}}, "model_stats": {"api_calls": 2}}
    infos = (spent, {"exit_status": "APIConnectionError"})
    records = [{"trajectory_format": "mini-swe-agent-1.1", "info": info, "messages": messages} for info in infos]
    run = importing(save(tmp_path / "t.jsonl", *records))
    assert [run.labels(id).merged for id in run.ids()] == [
        {"tool_ok": (False, None), "finished": False, "hit_turn_limit": False},
        {"tool_ok": (False, None)},
    ]


def test_resume_adds_traces_and_takes_labels_without_the_model(tmp_path, importing, request):
    source = save(tmp_path / "t.jsonl", chat("Rome", id=1), chat("Bern", id=2))
    importing(source, limit=1)
    run = importing(source, limit=None)
    request.getfixturevalue("no_model")
    (tmp_path / "labels.csv").write_text("\ufeffID;Resolved\r\n2;TRUE\r\n\r\n1;no\r\n")
    importing(source, labels=tmp_path / "labels.csv")
    importing(source)
    assert [run.labels(id).merged for id in run.ids()] == [{"resolved": False}, {"resolved": True}]
    (tmp_path / "labels.csv").write_text("id,resolved\n1,\n2,yes\n")
    importing(source, labels=tmp_path / "labels.csv")
    assert [run.labels(id).merged for id in run.ids()] == [{"resolved": None}, {"resolved": True}]
    with pytest.raises(UserError, match="has changed"):
        importing(save(source, chat("Rome", id=1, group="new"), chat("Bern", id=2)))


def test_a_trace_past_the_context_is_refused_or_listed(tmp_path, importing, request):
    source = save(tmp_path / "t.jsonl", chat("Rome"), chat("1 " * 9000))
    with pytest.raises(UserError, match=r"row 2: it has \d+ tokens"):
        importing(source, skip_unusable=False)
    run = importing(source)
    assert len(run.ids()) == 1
    assert audit_run(run.path).sound
    request.getfixturevalue("no_model")
    assert "1 traces were left out" in str(label_run(importing(source).path))


def test_a_merge_lists_what_any_shard_left_out(tmp_path, importing, cli):
    source = save(
        tmp_path / "t.jsonl", *(chat(f"{n}", instance_id=n) for n in "abc"), chat("1 " * 9000, instance_id="d")
    )
    for index in "01":
        importing(source, shard=f"{index}/2").path.rename(tmp_path / index)
    merged = cli("merge", tmp_path / "0", tmp_path / "1", "--out", tmp_path / "all", "--json")
    assert (merged["traces"], merged["planned"], len(merged["left_out"])) == (3, 3, 1)


@pytest.mark.parametrize("record", [chat("Rome"), fenced()])
@pytest.mark.parametrize("depth", [{"depth": "logprobs"}, {"depth": "turn", "max_new_tokens": 4}])
def test_imported_traces_replay(tmp_path, importing, record, depth):
    run = importing(save(tmp_path / "t.json", record), positions=("pre_tool",))
    save_file({"direction": np.ones(64, np.float32)}, tmp_path / "d")
    site = {"direction": tmp_path / "d", "layer": 1, "position": "pre_tool", "occurrence": -1}
    replay_run(run.path, tmp_path / "arms", ReplaySettings(alpha=2, controls=1, device="cpu", **site | depth))
    arms = Run(tmp_path / "arms")
    assert arms.manifest.retokenised
    assert len(arms.ids()) == 3
    assert audit_run(arms.path).sound
    export_run(arms.path, "atif", tmp_path / "atif")
    with pytest.raises(UserError, match="arm of a replay"):
        importing(tmp_path / "atif", "again")


@pytest.mark.parametrize(
    ("records", "rows", "problem"),
    [
        ([{"prompt": "hi"}], None, "no `messages`; found `prompt`"),
        ([{"schema_version": "ATIF-v1.6", "steps": []}], None, "agent is required"),
        ([{"messages": ["hi"]}], None, "role"),
        ([{"messages": "[{'role': 'user'}]"}], None, "not a valid JSON list"),
        ([{"history": [{"role": "user", "agent": name} for name in "ab"]}], None, "the agents 'a', 'b'"),
        ([chat("Rome", label="maybe")], None, "a label is"),
        ([chat("Rome", group="a"), chat("Rome", group="b")], None, "in the groups"),
        ([chat("Rome", id="a")], "id,ok\nb,1", "no row of"),
        ([chat("Rome", instance_id="a")] * 2, "id,ok\na,1", "fits both"),
        ([chat("Rome", instance_id="a")] * 2, "instance_id,ok\na,1\na,0", "different labels"),
    ],
)
def test_bad_input_is_refused(tmp_path, records, rows, problem):
    labels = tmp_path / "labels.csv"
    labels.write_text(rows or "")
    with pytest.raises(UserError, match=problem):
        read_conversations([save(tmp_path / "t.jsonl", *records)], ImportSettings(model="m", labels=rows and labels))
