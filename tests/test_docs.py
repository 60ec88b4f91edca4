"""The manual's examples run, and its names and links are real. docs/architecture.md says how blocks are marked."""

import ast
import asyncio
import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.main import get_command
from typer.testing import CliRunner

from harness.cli import app
from harness.common.records import validated
from tests.tiny import DENSE, SMOLLM, save_tiny_model

ROOT = Path(__file__).parents[1]
FIRST = ["README.md", "docs/first-study.md"]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NAMED = re.compile(r"# (\w+\.(?:py|toml))\n")

MODELS = [SMOLLM, "ibm-granite/granite-4.0-350m", "Qwen/Qwen3.6-27B", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-1.7B"]
SMALLER_TEXT = {
    "layers=[5, 14]": "layers=[0, 2]",
    "Add(14,": "Add(2,",
    "layers = [11, 23, 31, 43, 55]": "layers = [1, 3]",
    "attempts = 4": "attempts = 1",
    "size = 192": "size = 16",
    "size = 384": "size = 32",
    "--skip-layers 3,4": "--skip-layers 1,2",
    "--layer 14": "--layer 2",
    "--layer 27": "--layer 2",
    "--layer 11,23": "--layer 1,2",
    "--layers 17,39": "--layers 0,1",
    "synthetic-0-0": "q0",
}
# The last of a repeated flag wins. A random model answers nothing right, so a script answers half of dev.json.
SMALLER_FLAGS = {
    "run hotpotqa": "--data dev.json --limit 12 --layers 1,3 --agent scripted --script yes.json --task examples=false",
    "run larger:Larger": "--limit 24 --layers 2",
    "probe": "--k 5 --draws 2 --permutations 19",
    "replay": "--limit 1 --controls 1",
    "causal": "--limit 1 --alpha 0.5,1.5 --max-reply-tokens 16",
}


def blocks(page):
    return BLOCK.findall((ROOT / page).read_text())


def prose(page):
    return BLOCK.sub("", (ROOT / page).read_text())


def commands(group=None, prefix=""):
    for name, command in (group or get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(commands())


def shell_lines(text):
    lines = text.replace("\\\n", " ").replace("$SLURM_ARRAY_TASK_ID", "0").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def smaller(text):
    for large, small in SMALLER_TEXT.items():
        text = text.replace(large, small)
    return text


def run_command(words):
    extra = SMALLER_FLAGS.get(" ".join(words[:2])) or SMALLER_FLAGS.get(words[0], "")
    result = CliRunner().invoke(app, words + ([] if "--evaluate" in words else extra.split()), catch_exceptions=False)
    # A claim about a random model may fail.
    assert result.exit_code in ((0, 1) if words[:2] == ["claim", "test"] else (0,)), f"{words}\n{result.output}"


def run_page(page):
    found = [(language, smaller(text)) for not_run, language, text in blocks(page) if not not_run]
    for _, text in found:
        if named := NAMED.match(text):
            Path(named[1]).write_text(text)
    names = {}
    for language, text in found:
        if language == "python" and not NAMED.match(text):
            if waiting := eval(compile(text, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
                asyncio.run(waiting)
        elif language == "sh":
            for program, *words in shell_lines(text):
                if program == "rollprobe":
                    run_command(words)


@contextmanager
def inside(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", [*sys.path, str(folder)])
        yield


def write_readers_files(model):
    """What the pages take the reader to have. A folder with a hub model's name is loaded in its place."""
    for name in MODELS:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(model)
    question = {"supporting_facts": [["Io", 0]], "context": [["Io", ["Io is a moon."]]]}
    rows = [question | {"id": f"q{n}", "question": f"Is it {n}?", "answer": ["yes", "no"][n % 2]} for n in range(12)]
    chats = [[{"role": "user", "content": row["question"]}, {"role": "assistant", "content": "No."}] for row in rows]
    Path("trajectories").mkdir()
    files = {
        "dev.json": json.dumps(rows),
        "yes.json": json.dumps([{"name": "finish", "arguments": {"answer": "yes"}}]),
        "prompts.csv": "prompt,label\n" + "".join(f"{row['question']},{row['answer']}\n" for row in rows),
        "outcomes.csv": "id,resolved\n" + "".join(f"{row['id']},{row['answer']}\n" for row in rows),
        "conversations.jsonl": json.dumps({"messages": chats[0]}),
        "curt.jsonl": json.dumps({"messages": chats[0]}),
        "warm.jsonl": json.dumps({"messages": [chats[0][0], {"role": "assistant", "content": "Gladly!"}]}),
        "pairs.jsonl": json.dumps({"good": "The pilot is tired", "bad": "The pilot are tired"}),
    } | {f"trajectories/q{n}.json": json.dumps(chat) for n, chat in enumerate(chats)}
    for name, text in files.items():
        Path(name).write_text(text)
    save_file({"direction": np.ones(DENSE["hidden_size"], np.float32)}, "d.safetensors")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    with inside(folder):
        write_readers_files(save_tiny_model(tmp_path_factory.mktemp("model"), "llama", template=None))
        for page in FIRST:
            run_page(page)
        run_command(["run", "hotpotqa", "--model", SMOLLM, "--seed", "1", "--out", "runs/other"])
    return folder


def test_the_readme_and_the_first_study_end_in_reports(study):
    assert {path.name for path in study.glob("*.html")} == {"hotpot.html", "larger.html", "first.html"}
    assert len((study / "larger.py").read_text().splitlines()) < 60


@pytest.mark.parametrize("page", [page for page in PAGES if page not in FIRST and blocks(page)])
def test_examples_run(page, study, tmp_path):
    with inside(shutil.copytree(study, tmp_path / "study", symlinks=True)):
        run_page(page)


class Accepted(Exception):
    """A command's settings are valid, and it is about to start."""


def parse_command(words):
    length = 2 if " ".join(words[:2]) in COMMANDS else 1
    command = COMMANDS[" ".join(words[:length])]
    context = command.make_context(words[0], words[length:])
    # The file of --config may be the reader's own.
    if "config" in context.params and not context.params["config"]:
        with pytest.raises(Accepted):
            command.invoke(context)


@pytest.mark.parametrize("page", PAGES)
def test_examples_parse_as_written(page, monkeypatch):
    def stop_if_valid(*arguments):
        validated(*arguments)
        raise Accepted

    monkeypatch.setattr("harness.cli.common.validated", stop_if_valid)
    for _, language, text in blocks(page):
        assert language in ("sh", "python", "toml", "json", "csv", "text")
        if language == "python":
            compile(text, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        elif language == "sh":
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)
            for program, *words in shell_lines(text):
                if program == "rollprobe":
                    parse_command(words)
                elif program == "make":
                    assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
                assert all((ROOT / word).exists() for word in words if word.startswith(("scripts/", "tests/")))


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/speed.md"])
def test_flags_in_the_text_exist(page):
    options = [option for command in COMMANDS.values() for option in command.params]
    real = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"[` ](--[a-z][a-z-]*)", prose(page))) <= real | {"--help"}


def test_the_api_table_has_every_command_and_real_names():
    rows = dict(re.findall(r"^\| `([a-z -]+)` \| (.*) \|$", prose("docs/python.md"), re.MULTILINE))
    assert rows.keys() == COMMANDS.keys()
    for name in re.findall(r"[`( ]([A-Za-z][\w.]*)\(", prose("docs/python.md")):
        assert callable(pkgutil.resolve_name(name if "." in name else f"harness.{name}"))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor and target.exists() else []
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append((name, anchor))
    assert not broken


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in prose("README.md")] == []
