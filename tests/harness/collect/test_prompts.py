import json

import pytest
from transformers import AutoTokenizer

from agents.errors import UserError
from harness import CaptureSettings, Run, audit_run, capture_prompts, load_dataset
from tests.tiny import tiny_model, tiny_tokenizer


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
        ("text,label\na,1", "either `prompt`"),
        ("prompt\na", "label"),
        ('messages;label\n[{"role": "human", "content": "a"}];1', "row 2: .* `role` of system"),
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
