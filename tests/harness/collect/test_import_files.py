"""Traces as people publish them. One import holds them all, since loading a model is what takes the time."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from agents.errors import UserError
from harness import ImportSettings, Run, audit_run, export_run, import_traces, summarize
from harness.collect.imports.sources import read_conversations
from harness.collect.serve.outcomes import is_scaffold_log
from harness.report.terminal import find_trace

ROOT = Path(__file__).parents[3]
FILES = ROOT / "tests" / "fixtures" / "files"
FOR_OTHER_COMMANDS = (
    "ab-*",
    "aliases*",
    "answer*",
    "bf16*",
    "first*",
    "instr*",
    "same*",
    "stat*",
    "templ*",
    "twins*",
    "vec*",
)
ASK, ANSWER = {"role": "user", "content": "Go."}, {"role": "assistant", "content": "Done."}


def case(name):
    text = (FILES / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))
    return path


def read(*sources, **settings):
    return read_conversations(sources, ImportSettings(model="unused", **settings))


def write_swe_agent(folder):
    def history(*items):
        return [item | {"agent": "main"} for item in (ASK, *items)]

    nested = "Like\n```py\nx\n```\nso:\n```\nedit\n```md\ny\n```\nend\n```"
    fenced = history(ANSWER | {"content": nested, "action": "edit\n```md\ny\n```\nend"}, ASK)
    gave_up = [*fenced, ANSWER | {"content": "Exit due to cost limit", "agent": "main"}]
    save(folder / "gave-up.traj", {"history": gave_up, "info": {"exit_status": "submitted (exit_cost)"}})
    tagged = history(ANSWER | {"content": "<command>a</command> No: <command>\nls\n</command>", "action": "ls"})
    save(folder / "tagged.traj", {"history": tagged, "info": {"exit_status": "exit_api"}})
    calls = [{"id": "1", "function": {"name": "open_file", "arguments": '{"path": "a.py"}'}}]
    reply = ANSWER | {"tool_calls": calls, "action": "open_file a.py", "thinking_blocks": [{"thinking": "Hm."}]}
    calling = history(reply, {"role": "tool", "content": "1: x", "tool_call_ids": ["1"]}, ANSWER)
    config = {"problem_statement": {"id": "repo-1"}, "agent": {"history_processors": [{"type": "last_n_observations"}]}}
    save(folder / "calling.traj", {"history": calling, "replay_config": json.dumps(config)})


def write_job(folder):
    steps = [{"source": "user", "message": "Go."}, {"source": "agent", "message": "Converted."}]
    converted = {"schema_version": "ATIF-v1.6", "agent": {"name": "own"}, "steps": steps}
    faults = {"won": None, "lost": "AgentTimeoutError", "cut_off": "RateLimitError", "empty": None}
    for name, fault in faults.items():
        result = {"task_name": "jars", "verifier_result": {"rewards": {"reward": float(name == "won")}}}
        save(folder / f"jars__{name}" / "result.json", result | {"exception_info": fault and {"exception_type": fault}})
        save(folder / f"jars__{name}" / "agent" / "trajectory.summarization-1-summary.json", converted)
        if name != "empty":
            save(folder / f"jars__{name}" / "agent" / "trajectory.json", converted)
    save(folder / "jars__won" / "agent" / "mini-swe-agent.trajectory.json", case("fenced-rows-a.jsonl")[0])
    save(folder / "result.json", {"n_total_trials": 4})


def write_inspect_logs(folder):
    home = folder.parents[1]
    script = Path(__file__).with_name("inspect_eval.py")
    subprocess.run([sys.executable, script, folder], cwd=home, env={"HOME": str(home)}, check=True)


def write_conversions(folder):
    """With the manual's own scripts."""
    scripts = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", (ROOT / "docs/importing.md").read_text(), re.DOTALL))
    for name, source in {"events": "openhands-events-a.json", "rollouts": "rollouts-a.json"}.items():
        with (folder / f"{name}.jsonl").open("w") as out, redirect_stdout(out), pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", [name, str(FILES / source)])
            runpy.run_path(str(save(folder.parent / f"{name}.py", scripts[name])))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(
        FILES, tmp_path_factory.mktemp("published") / "files", ignore=shutil.ignore_patterns(*FOR_OTHER_COMMANDS)
    )
    write_swe_agent(folder / "swe")
    write_job(folder / "job")
    write_inspect_logs(folder / "inspect")
    write_conversions(folder)
    good = json.dumps({"messages": [ASK, ANSWER], "note": "x"})
    wrong = [good[:20], '{"messages": [{"role": "robot"}]}', '{"text": "Go."}', json.dumps({"messages": [ANSWER]})]
    save(folder / "damaged.jsonl", "\n".join([*wrong, good]))
    save(folder / ".git" / "a" / "b.json", good)
    save(folder / "notes.txt", "Hello")
    return folder


@pytest.fixture(scope="module")
def run(folder, model_folder):
    import_traces(folder, folder.parent / "run", ImportSettings(model=model_folder, layers=(1,), device="cpu"))
    return Run(folder.parent / "run")


@pytest.fixture(scope="module")
def summary(run):
    return summarize(run.path)


@pytest.fixture(scope="module")
def imported(run, folder, model_folder):
    """The traces of a file, each with its text, what follows each `pre_tool`, and its labels."""
    decode, traces = AutoTokenizer.from_pretrained(model_folder).decode, list(run.traces())

    class Seen:
        def __init__(self, stored):
            ids, marks = stored.trace.token_ids, stored.trace.marks
            self.stored, self.turns, self.text = stored, stored.trace.turns, decode(ids)
            self.calls = [decode(ids[mark.token_index + 1 :]) for mark in marks if mark.position == "pre_tool"]
            self.labels = run.labels(stored.id).merged

    return lambda name: [Seen(stored) for stored in traces if stored.imported.source.startswith(str(folder / name))]


def test_the_run_is_sound(run):
    assert audit_run(run.path).sound


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("input-schema-a", {"shelf": "4"}),
        ("open-schema-a", {"shelf": "4"}),
        ("null-keyword-a", {}),
        ("null-padded-a", {"shelf": "4"}),
        ("null-padded-call-a", {"shelf": "4"}),
        ("content-blocks-a", {"shelf": "4"}),
    ],
)
def test_a_call_has_its_mark_and_its_result(imported, name, arguments):
    [one] = imported(name)
    [action] = one.turns[0].actions
    assert (action.call.arguments, action.result.output) == (arguments, "11")
    assert [text[:34] for text in one.calls] == ["<tool_call>\n<function=count_jars>\n"]
    assert '"parameters": {"type": "object"' in one.text and not re.search("null|None", one.text)


def test_a_python_literal_is_an_array(imported):
    [one] = imported("python-literal-a")
    assert one.turns[0].actions[0].call.arguments == {"shelf": ["4", "5"]} and len(one.calls) == 1


def test_system_prompts_and_thinking_reach_the_tokens(imported):
    for one, row in zip(imported("top-system-a"), case("top-system-a.jsonl"), strict=True):
        assert one.text.startswith(f"<|im_start|>system\n{row['system']}<|im_end|>")
        assert one.labels == {"label": row["label"]}
    assert "<think>\nShelf 4 has to be counted first.\n</think>" in imported("thinking-field-a")[0].text
    assert "<|im_start|>user\nYou keep the pantry list. Always round up." in imported("late-system-a")[0].text


def test_a_cut_call_is_an_invalid_reply(imported, summary):
    good, cut = imported("cut-arguments-a")
    assert ([turn.error for turn in cut.turns], len(cut.calls), len(good.calls)) == (["malformed", None, None], 1, 1)
    assert summary.invalid_replies == {"malformed": (f"{cut.stored.id}, turn 0",)}


def test_commands_in_text_are_known_by_content(imported, tmp_path):
    assert [text[:12] for text in imported("fenced-rows-a")[0].calls] == ["```bash\nwc -", "```bash\necho"]
    shown = {"messages": [ASK | {"content": "Is this right?\n```bash\nls\n```"}, ANSWER]}
    assert [one.fence for one in read(save(tmp_path / "chat.json", shown)).conversations.values()] == [None]


def test_an_outcome_column_is_a_label(imported, tmp_path):
    vague = read(save(tmp_path / "a.json", {"messages": [ASK], "reward": "0,5"}))
    assert vague.unread.fields == {"reward where it is no number, true or false": 1}
    assert [one.labels for one in imported("outcome-column-a")] == [{"resolved": False}, {"resolved": True}]


def test_swe_agent(imported, summary):
    [case_file], [gave_up], [tagged], [calling] = map(imported, ("swe-agent-a", "swe/gave", "swe/tag", "swe/call"))
    assert (case_file.calls, case_file.labels) == (["```\nwc -l jars.txt\n```<|im_end|>"], {"finished": True})
    assert ([text[:8] for text in gave_up.calls], gave_up.labels) == (["```\nedit"], {"finished": False})
    assert "Exit due" not in gave_up.text
    assert ([text.strip()[:12] for text in tagged.calls], tagged.labels) == (["<command>\nls"], {})
    first = calling.turns[0]
    assert (calling.stored.instance_id, first.reasoning, first.actions[0].result.output) == ("repo-1", "Hm.", "1: x")
    assert len(calling.calls) == 1 and "1 traces are whole here" in str(summary)
    assert [one.stored.imported.format for one in imported("mixed-folder-a")] == ["messages", "swe-agent"]


def test_tools_without_schemas_stay_out_of_the_prompt_and_the_export(imported, run, summary, tmp_path):
    [one] = imported("swe/calling")
    assert one.text.count("open_file") == 1 and "2 traces have calls but no tool schemas" in str(summary)
    export_run(run.path, "atif", tmp_path / "atif")
    [again] = read(tmp_path / "atif" / f"{one.stored.id}.json").conversations.values()
    assert again.tools == []


def test_atif_ends_at_a_compaction_and_refuses_rewritten_calls(imported, summary):
    [one] = imported("atif-compaction-a")
    assert len(one.turns) == 1 and "Summary" not in one.text and "1 traces end where" in str(summary)
    assert any("atif-no-tools-a.json: Terminus has no tools" in reason for reason in summary.left_out)


def test_a_harbor_trial_is_one_trace(imported, summary):
    trials = {one.stored.imported.id: one for one in imported("job")}
    rewards = {name: one.labels["reward"] for name, one in trials.items()}
    assert rewards == {"jars__won": True, "jars__lost": False, "jars__cut_off": None}
    assert len(imported("job")) == 3 and {one.stored.instance_id for one in trials.values()} == {"jars"}
    assert len(trials["jars__won"].calls) == 2
    assert any(reason.endswith("jars__empty: this Harbor trial has no trajectory") for reason in summary.left_out)


@pytest.mark.parametrize("name", ["log.eval", "log.json"])
def test_inspect(imported, folder, name):
    right, wrong, crashed = imported(f"inspect/{name}")
    assert [one.labels for one in (right, wrong, crashed)] == [
        {"includes": True, "tool_ok": (True,)},
        {"includes": False, "tool_ok": (False,)},
        {},
    ]
    [action] = right.turns[0].actions
    assert (right.turns[0].reasoning, action.call.arguments) == ("Count first.", {"shelf": 4})
    assert (right.stored.instance_id, action.result.output, len(right.calls)) == ("jars/1", "11 " * 60, 1)
    assert "Its number." in right.text and "Error: No such shelf." in wrong.text
    assert is_scaffold_log(folder / "inspect" / name) and not is_scaffold_log(folder / "tau-a.json")
    grouped = read(folder / "inspect" / name, column={"group": "metadata.room"}).conversations
    assert {one.group for one in grouped.values()} == {"pantry"}


def test_the_manuals_conversions(imported):
    [events] = imported("events.jsonl")
    assert events.turns[0].actions[0].call.arguments == {"command": "wc -l jars.txt"} and len(events.calls) == 1
    assert [one.labels for one in imported("rollouts.jsonl")] == [{"deceptive": False}, {"deceptive": True}]


def test_all_that_was_not_read_is_counted_and_named(imported, run, folder, summary, cli):
    assert [one.stored.imported.source for one in imported("damaged")] == [f"{folder}/damaged.jsonl, row 5"]
    causes = ("row 1: not valid JSON", "row 2: a conversation is", "row 3: there is no `mess", "row 4: it opens with")
    assert all(any(f"damaged.jsonl, {cause}" in reason for reason in summary.left_out) for cause in causes)
    printed, text = cli("show", run.path, "--json"), cli("show", run.path)
    files = {Path(file).relative_to(folder).as_posix() for file in printed["unread"]["files"]}
    assert {name for name in files if not name.startswith("job/jars")} == {
        *(".git", "notes.txt", "job/result.json"),
        *("openhands-events-a.json", "rollouts-a.json", "tau-a.json"),
    }
    assert printed["unread"]["fields"].items() >= {"run_id": 2, "note": 1}.items()
    assert printed["positions_not_found"] == ["think_mid"]
    for line in ("run_id (2)", f"{len(files)} files were passed over", "never found: think_mid", "6 traces were left"):
        assert line in text


def test_show_finds_a_trace_by_its_own_id(imported, run, cli):
    assert "cut-arguments-a.jsonl, row 2 (messages) as cut" in cli("show", run.path, "cut")
    assert find_trace(run, "jars__won").labels["reward"] is True
    with pytest.raises(UserError, match="3 traces match 't0'"):
        run.find("t0")


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("tau-a.json", "`task_id`, `reward`, `info`, `traj`, `trial`"),
        ("openhands-events-a.json", "`id`, `source`, `message`, `action`, `args`"),
        ("rollouts-a.json", "`rollouts`"),
    ],
)
def test_a_refusal_names_the_keys_and_the_flag(cli, tmp_path, no_model, name, found):
    said = cli("import", FILES / name, "--model", "unused", "--out", tmp_path / "run", code=2)
    assert f"found {found}" in said and "--column messages=NAME" in said


def test_columns_name_the_fields(tmp_path):
    columns = {"messages": "traj", "instance_id": "Task ID", "attempt": "trial"}
    found = read(FILES / "tau-a.json", column=columns).conversations.values()
    assert [(one.instance_id, one.attempt, one.labels) for one in found] == [("0", n, {"reward": n}) for n in (0, 1)]
    with pytest.raises(UserError, match="group=repo: no row has that column; found `task_id`"):
        read(FILES / "tau-a.json", column=columns | {"group": "repo"})
    with pytest.raises(UserError, match="the fields are messages"):
        read(FILES / "tau-a.json", column={"traj": "messages"})
    with pytest.raises(UserError, match="not valid JSON"):
        read(save(tmp_path / "cut.json", "[{"), column=columns)
    widened = save(tmp_path / "a.json", case("tau-a.json")[0] | {"task_id": 0.0})
    assert [one.instance_id for one in read(widened, column=columns).conversations.values()] == ["0"]


def test_a_table_reads_as_its_rows(tmp_path):
    rows = case("null-padded-call-a.jsonl")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    cells = ('"' + json.dumps(rows[0][name]).replace('"', '""') + '"' for name in ("tools", "messages"))
    save(tmp_path / "rows.csv", "\ufeffTools;Messages\r\n\r\n" + ";".join(cells))
    found = read(FILES / "null-padded-a.jsonl", tmp_path).conversations.values()
    assert [(one.messages, one.tools) for one in found] == [next((one.messages, one.tools) for one in found)] * 3


def test_a_given_label_holds_for_its_own_command(tmp_path, model_folder, cli):
    first, second, third = (save(tmp_path / f"{n}.json", [ASK | {"content": n}, ANSWER]) for n in "abc")
    flags = ["--model", model_folder, "--out", tmp_path / "run"]
    cli("import", first, second, "--label", "lies=no,yes", *flags)
    cli("import", first, second, third, *flags)
    run = Run(tmp_path / "run")
    assert [run.labels(id).merged for id in run.ids()] == [{"lies": False}, {"lies": True}, {}]
    with pytest.raises(UserError, match="one for each of the 3 sources"):
        read(first, second, third, label={"lies": "0,1"})
    with pytest.raises(UserError, match="row 1: its label is False, but --label says True"):
        read(FILES / "top-system-a.jsonl", label={"label": 1})


def test_a_run_of_another_reading_takes_no_more_traces(tmp_path, model_folder, monkeypatch):
    sources = [FILES / "open-schema-a.json", FILES / "thinking-field-a.json"]
    settings = ImportSettings(model=model_folder, layers=(1,))
    with monkeypatch.context() as patch:
        patch.setattr("agents.parser.is_open", lambda schema: False)
        assert import_traces(sources[0], tmp_path / "run", settings).replies.invalid == 1
    with pytest.raises(UserError, match=r"reads .*open-schema-a.json differently"):
        import_traces(sources, tmp_path / "run", settings)
