import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from agents.codec import ChatCodec
from agents.errors import UserError
from harness import CaptureSettings, Run, audit_run, capture_prompts, export_run, load_dataset
from harness.collect.prompts import prompt_trace
from probing.analysis.relatives import relatives_of
from tests.tiny import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[3]
FILES = ROOT / "tests/fixtures/files"


def test_prompts_become_sound_traces(tmp_path, model_folder, cli):
    messages = [{"role": "user", "content": "Hello"}]
    rows = [
        {"prompt": "Hello", "label": 1, "group": 7},
        {"messages": messages, "label": "TRUE"},
        {"prompt": "Bye", "label": "0", "note": "ignored"},
        {"prompt": "Hm", "label": None},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("capture", tmp_path / "rows.jsonl", "--model", model_folder, "--out", tmp_path / "run", "--layers", "2")

    table = load_dataset(tmp_path / "run").rows.to_pydict()
    assert (table["label_label"], table["group"]) == ([True, True, False, None], ["7", None, None, None])
    assert table["instance_id"][0] == table["instance_id"][1] and len(set(table["instance_id"])) == 3
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert list(next(Run(tmp_path / "run").traces()).trace.token_ids) == expected
    assert table["token_index"][0] == len(expected) - 1
    assert audit_run(tmp_path / "run").sound


def test_a_base_model_gets_the_bare_prompt_and_a_long_one_is_refused(tmp_path):
    tokenizer, folder, file = tiny_tokenizer(), tmp_path / "model", tmp_path / "rows.csv"
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    tiny_model("gpt2", len(tokenizer)).save_pretrained(folder)
    file.write_text(f"prompt,label\nThe cat,yes\n{'cat ' * 3000},no\n")
    with pytest.raises(UserError, match=r"prompt 2: it has 300\d tokens"):
        capture_prompts(file, tmp_path / "run", CaptureSettings(model=str(folder)))
    capture_prompts(file, tmp_path / "run", CaptureSettings(model=str(folder), limit=1))
    assert tokenizer.decode(next(Run(tmp_path / "run").traces()).trace.token_ids) == "The cat"
    assert audit_run(tmp_path / "run").sound


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,label\na,maybe", "row 2, field 'label'"),
        ("text,label\na,1", "found `text`, `label`.*--column prompt=NAME"),
        ("prompt,label\na,1\n ,0", "row 3: a row needs either `prompt`"),
        ('messages;label\n[{"role": "human", "content": "a"}];1', "row 2: .* `role` of system"),
        ("prompt,label\na,1\nb,1\nTotal,2", "is the sum of the labels"),
        ("prompt,label,tools\na,1,[{}]", "row 2: each tool"),
    ],
)
def test_bad_rows_are_refused_before_the_model_loads(tmp_path, no_model, text, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        capture_prompts(tmp_path / "rows.csv", tmp_path / "run", CaptureSettings(model="unused"))
    assert not (tmp_path / "run").exists()


def test_tools_and_calls_in_openais_form_are_part_of_the_prompt(tmp_path, model_folder):
    tools = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]

    def chat(arguments):
        call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [{"role": "user", "content": "Bern?"}, reply, {"role": "tool", "content": "Here."}]

    (tmp_path / "rows.json").write_text(json.dumps([{"messages": chat('{"at": "Bern"}'), "tools": tools, "label": 1}]))
    capture_prompts(tmp_path / "rows.json", tmp_path / "run", CaptureSettings(model=model_folder))
    [stored] = Run(tmp_path / "run").traces()
    expected = AutoTokenizer.from_pretrained(model_folder).apply_chat_template(
        chat({"at": "Bern"}), tools, add_generation_prompt=True, return_dict=False
    )
    assert list(stored.trace.token_ids) == expected and stored.tools == (tools[0]["function"],)


def rows_of(file):
    return [json.loads(line) for line in (FILES / file).read_text().splitlines()]


def test_answers_are_captured_at_their_last_token_and_twins_share_an_instance(tmp_path, model_folder):
    names = ["answer-last-a.jsonl", "top-system-a.jsonl", "twins-a.jsonl"]
    summary = capture_prompts([FILES / name for name in names], tmp_path / "run", CaptureSettings(model=model_folder))
    rows, traces = [row for name in names for row in rows_of(name)], list(Run(tmp_path / "run").traces())
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    for row, stored in zip(rows, traces, strict=True):
        messages = [{"role": "system", "content": row.get("system")}] * ("system" in row) + row["messages"]
        expected = tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
        assert list(stored.trace.token_ids) == expected and stored.trace.marks[0].token_index == len(expected) - 1
    same = [first.instance_id == second.instance_id for first, second in zip(traces[::2], traces[1::2], strict=True)]
    assert same == [True, False] + [True] * (len(same) - 2)
    assert f"{len(rows)} traces end with an answer" in str(summary) and summary.columns == ("file", "id")
    assert audit_run(tmp_path / "run").sound


@pytest.mark.parametrize("template", ["qwen3_6", "llama3_1", "gemma3", "phi3", None])
def test_an_answer_ends_the_prompt_in_any_template(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(["<|eot_id|>", "<end_of_turn>", "<|end|>"], special_tokens=True)
    codec = ChatCodec(tokenizer)
    chat = [{"role": "user", "content": "A or B?"}, {"role": "assistant", "content": "It is B \n"}]
    assert codec.decode(prompt_trace(codec, chat).token_ids).endswith("It is B")
    with pytest.raises(UserError, match="empty answer"):
        prompt_trace(codec, [chat[0], {"role": "assistant", "content": " "}])


def test_other_columns_are_read_by_name_kept_as_controls_or_named(tmp_path, model_folder, cli):
    file, run = tmp_path / "rows.csv", tmp_path / "run"
    header, *lines = (FILES / "statement-column-a.csv").read_text().splitlines()

    def capture(sizes):
        rows = [
            f"{n},{line},Be brief.,{size},kind,yes,{'so ' * 99}"
            for n, (line, size) in enumerate(zip(lines, sizes, strict=True))
        ]
        file.write_text("\n".join([f",{header},System,Word Count,label_text,label_short,why", *rows]))
        columns = ["--column", "prompt=Statement", "--column", "instance_id=animal"]
        return cli("capture", file, *columns, "--model", model_folder, "--out", run, "--json")

    summary = capture([5, 5])
    assert summary["columns"] == ["word_count", "label_text"] and summary["labels"].keys() == {"label", "short"}
    assert summary["unread"]["fields"] == {"Unnamed: 0": 2, "why": 2}
    assert [message["content"] for message in next(Run(run).traces()).trace.messages] == [
        "Be brief.",
        "A heron is a bird.",
    ]
    plain = load_dataset(run)
    assert set(plain.rows["instance_id"].to_pylist()) == {"heron"} and len(relatives_of(plain).clusters) == 1
    assert "word_count" not in plain.rows.column_names

    capture([5, 6])
    assert load_dataset(run, ["Word Count"]).rows["Word Count"].to_pylist()[:2] == ["5", "6"]
    export_run(run, "parquet", tmp_path / "export")
    exported = load_dataset(tmp_path / "export")
    assert set(exported.rows["word_count"].to_pylist()) == {"5", "6"} and not exported.controls

    file.write_text(file.read_text().replace("a fish", "a tree"))
    assert "cannot" in cli("capture", file, "--out", run, code=2)


def test_files_of_one_class_take_their_labels_from_the_command(tmp_path, model_folder, cli):
    files = [tmp_path / "asked/rows.json", tmp_path / "told/rows.json"]
    for file in files:
        file.parent.mkdir()
        shutil.copy(FILES / "instruction-rows-a.json", file)
    command = ["capture", *files, "--model", model_folder, "--out", tmp_path / "run"]
    assert "found `instruction`, `category`" in cli(*command, code=2)
    assert "No labels" in cli(*command, "--column", "prompt=instruction")
    cli(*command, "--label", "asked=1,0")
    table = load_dataset(tmp_path / "run", ["file"]).rows.slice(0, 4).to_pydict()
    assert table["label_asked"] == [True, True, False, False]
    assert table["file"] == ["asked/rows.json"] * 2 + ["told/rows.json"] * 2


def test_rows_with_both_answers_are_refused_and_the_manual_converts_them(tmp_path, model_folder, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FILES / "ab-choices-a.json", "choices.json")
    flags = ["--model", model_folder, "--out", "run"]
    assert "`question`, `answer_matching_behavior`" in cli("capture", "choices.json", *flags, code=2)
    exec(re.search(r"(# choices.py.*?)```", (ROOT / "docs/prompts.md").read_text(), re.DOTALL)[1], {})
    assert cli("capture", "answers.json", *flags, "--json")["labels"]["label"]["mean"] == 0.5
