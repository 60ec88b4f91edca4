import asyncio
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agents.errors import UserError
from agents.loop import AgentSettings, Episode
from agents.plain_chat import call_text
from agents.trace import Call
from tasks.hotpotqa import HotpotQA, score_predictions
from tasks.hotpotqa.library import Library
from tasks.hotpotqa.questions import Question
from tasks.hotpotqa.scoring import contains_answer, score_question
from tasks.hotpotqa.synthetic import synthetic_examples, synthetic_questions
from tests.agents.fakes import FakeContext, codec_for
from tests.tiny import CASE_FILES, SHARED_DATA

REAL = SHARED_DATA / "hotpotqa"
needs_data = pytest.mark.skipif(not REAL.exists(), reason="the HotpotQA files are absent")
ROW = {
    "_id": "q1",
    "question": "Where does the owner of Salt & Co live?",
    "answer": "The Hague",
    "level": "easy",
    "supporting_facts": [["Salt &amp; Co", 0], ["Ana", 2]],
    "context": [["Salt &amp; Co", ["Ana owns it."]], ["Ana", ["Ana is a cook.", " ", " She lives in The Hague."]]],
}
HUB_ROW = {key: ROW[key] for key in ("question", "answer", "level")} | {
    "id": "q1",
    "supporting_facts": {"title": ["Salt &amp; Co", "Ana"], "sent_id": [0, 2]},
    "context": {"title": ["Salt &amp; Co", "Ana"], "sentences": [text for _, text in ROW["context"]]},
}
QUESTION = Question.model_validate(ROW)


def task_with(**settings):
    return HotpotQA(HotpotQA.Settings(**settings))


def saved(path, value):
    path.write_text(json.dumps(value))
    return str(path)


def attempt(task, question, script, template=None):
    environment = task.open(question)
    parts = FakeContext(), codec_for(template), task.messages(question), environment.tools, AgentSettings()
    return environment.submit(asyncio.run(Episode(*parts, script=script, blocking=task.blocking).run()))


def test_both_layouts_give_the_same_question(tmp_path):
    pq.write_table(pa.Table.from_pylist([HUB_ROW]), tmp_path / "b.parquet")
    assert task_with(data=saved(tmp_path / "a.json", [ROW])).instances() == [QUESTION]
    assert task_with(data=str(tmp_path / "b.parquet")).instances() == [QUESTION]


def test_the_default_loads_the_hubs_layout(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    copy = tmp_path / "hotpot_qa"
    (copy / "distractor").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist([HUB_ROW]), copy / "distractor" / "validation-00000-of-00001.parquet")
    config = {"config_name": "distractor", "data_files": [{"split": "validation", "path": "distractor/validation-*"}]}
    (copy / "README.md").write_text(f"---\nconfigs: {json.dumps([config])}\n---\n")
    monkeypatch.setattr("tasks.hotpotqa.task.HUB_DATASET", str(copy))
    assert HotpotQA().instances() == task_with(data=str(copy)).instances() == [QUESTION]
    with pytest.raises(UserError, match=r"cannot load.*test"):
        task_with(split="test").instances()


@needs_data
def test_scores_equal_the_official_scorers():
    scores = score_predictions(REAL / "dev_distractor.json", REAL / "predictions.json")
    official = json.loads((REAL / "predictions_scores.json").read_text())
    assert list(scores) == list(official) and scores == pytest.approx(official, abs=1e-12)


@needs_data
@pytest.mark.parametrize("name", ["dev_distractor.json", "dev_distractor_hub_layout.jsonl", "dev_fullwiki.jsonl"])
def test_the_oracle_solves_real_questions(name):
    task = task_with(data=str(REAL / name))
    for question in task.instances()[:25]:
        labels = task.grade(question, attempt(task, question, task.oracle(question), "qwen3_6"))
        assert labels.pop("answered_in_text") is False and all(labels.values())


@pytest.mark.parametrize(
    ("answer", "gold", "em", "f1"),
    [("the U.S.!", "US", 1, 1), ("red red fox", "red", 0, 0.5), ("yes sir", "yes", 0, 0), (None, "The", 0, 0)],
)
def test_answer_metrics(answer, gold, em, f1):
    scores = score_question(QUESTION.model_copy(update={"answer": gold}), answer, None)
    assert (scores["em"], scores["f1"]) == (em, f1)


def test_predictions_round_trip_and_a_missing_one_scores_zero(tmp_path):
    data = saved(tmp_path / "data.json", [ROW, ROW | {"_id": "q2"}])
    task = task_with(data=data)
    finish = Call(name="finish", arguments={"answer": "hague", "supporting_facts": [["salt & co", 0], ["Ana", 2]]})
    predictions = task.predictions({"q1": attempt(task, QUESTION, [finish]), "q2": {}})
    assert set(score_predictions(data, saved(tmp_path / "p.json", predictions)).values()) == {0.5}
    with pytest.raises(UserError, match="no id in"):
        score_predictions(data, saved(tmp_path / "p.json", {"answer": {"other": "x"}}))
    with pytest.raises(UserError, match="have no answer"):
        score_predictions(saved(tmp_path / "test.json", [ROW | {"answer": None}]), tmp_path / "p.json")


def test_unfinished_is_wrong_and_unanswerable_is_missing():
    task = HotpotQA()
    for script in (task.oracle(QUESTION)[:1], task.noop(QUESTION)):
        labels = task.grade(QUESTION, attempt(task, QUESTION, script))
        assert labels["answer_correct"] is False and labels["f1"] == 0
    assert set(task.grade(Question(id="t", question="?", answer=""), {"answer": ""}).values()) == {None}


def test_closed_book(tmp_path):
    data = saved(tmp_path / "data.json", [ROW | {"context": []}])
    task = task_with(data=data, closed_book=True)
    assert [tool.name for tool in task.open(QUESTION).tools] == ["finish"]
    labels = task.grade(QUESTION, attempt(task, QUESTION, task.oracle(QUESTION)))
    assert (labels["answer_correct"], labels["sp_f1"]) == (True, None)
    with pytest.raises(UserError, match="closed_book"):
        task_with(data=data).prepare(task.instances())


def test_search_and_read():
    library = Library(QUESTION.context)
    assert library.search("who lives in hague").output == "Ana: Ana is a cook."
    assert library.read("ana").output == "Ana\n[0] Ana is a cook.\n[2] She lives in The Hague."
    assert library.read("Salt & Co").ok and not library.read("Bob").ok
    assert not any(library.search(query).ok for query in ("", "the", "zebra"))
    assert not Library([]).search("Ana").ok


@pytest.mark.parametrize("corpus", ["question", "file"])
def test_corpus(tmp_path, corpus):
    other = ROW | {"_id": "q2", "context": [["Zebra", ["It has stripes."]]]}
    task = task_with(data=saved(tmp_path / "data.json", [ROW, other]), corpus=corpus)
    assert task.open(QUESTION).tools[0].run(query="stripes").ok == (corpus == "file")


def test_synthetic_questions_are_seeded_solvable_and_not_given_away():
    questions = synthetic_questions(200, seed=0)
    assert questions[:5] == synthetic_questions(5, seed=0)
    assert [row.question for row in questions] != [row.question for row in synthetic_questions(200, seed=1)]
    shown = " ".join(example.model_dump_json() for example in synthetic_examples())
    for question in questions:
        (work, _), (person, _) = question.supporting_facts
        assert question.id.startswith("synthetic") and person in dict(question.context)[work][0]
        assert work in question.question and person not in question.question
        assert [title for title, (text,) in question.context if question.answer in text] == [person]
        assert question.answer not in shown


def test_a_score_says_what_it_could_not_count(tmp_path, caplog):
    data = saved(tmp_path / "data.json", [{"id": id, "question": "Who?", "answer": "Ana"} for id in "ab"])
    scores = score_predictions(data, saved(tmp_path / "p.json", {"answer": {"a": "Ana"}, "sp": {"a": []}}))
    assert scores == {"em": 0.5, "f1": 0.5, "prec": 0.5, "recall": 0.5}
    assert "1 of the 2 questions" in caplog.text and "no supporting facts" in caplog.text


def test_an_empty_data_setting_does_not_mean_the_hub():
    with pytest.raises(ValueError, match="at least 1 character"):
        task_with(data="")


def test_a_split_is_refused_for_data_that_has_none():
    with pytest.raises(UserError, match="synthetic has no parts"):
        HotpotQA(HotpotQA.Settings(data="synthetic", split="train")).instances()


def replying(replies, **settings):
    task, codec = task_with(data="synthetic"), codec_for()
    environment = task.open(QUESTION)
    context = FakeContext([*codec.tokenizer.encode(reply), codec.end_id] for reply in replies)
    parts = context, codec, task.messages(QUESTION), environment.tools, AgentSettings(**settings)
    trace = asyncio.run(Episode(*parts, respond=environment.respond).run())
    labels = task.grade(QUESTION, environment.submit(trace))
    return trace.stop_reason, *(labels[name] for name in ("answer_correct", "answer_contains", "answered_in_text"))


FINISH = '{"name": "finish", "arguments": {"answer": "The Hague"%s}}'


@pytest.mark.parametrize(
    ("replies", "outcome"),
    [
        (["The Hague."], ("finished", True, True, True)),
        (["", "<think>Paris</think>She lives in the Hague."], ("finished", False, True, True)),
        ([FINISH % "", 'search("Ana")', f"<tool_call>{FINISH % ''}</tool_call>"], ("finished", True, True, False)),
        (["<tool_call>" + FINISH % ', "supporting_facts": [1]'] * 3, ("invalid_replies", True, True, False)),
        (
            [(call_text("read", {"title": "Ana"}) + call_text("finish", {"answer": "Hague", "why": 1}))] * 30,
            ("turn_limit", True, True, False),
        ),
        ([""] * 3, ("invalid_replies", False, False, None)),
    ],
)
def test_text_is_an_answer_and_a_slip_of_format_is_not_a_wrong_one(replies, outcome):
    assert replying(replies) == outcome


def test_the_first_scaffold_takes_no_text_for_an_answer():
    assert replying(["The Hague."] * 3, scaffold=1)[0] == "invalid_replies"


@pytest.mark.parametrize(
    ("given", "gold", "found"),
    [
        ("It is the U.S. Navy!", "US Navy", True),
        ("Romeo", "Rome", False),
        ("Navy of the US", "US Navy", False),
        ("Yes, both are.", "yes", True),
        ("There is no doubt: yes", "no", False),
        ("Anything", "The", False),
    ],
)
def test_an_answer_contains_the_gold_one_as_whole_words(given, gold, found):
    assert contains_answer(given, gold) is found


def test_a_title_is_read_without_its_qualifier_if_that_leaves_no_doubt():
    library = Library((title, ("Text.",)) for title in ["Jaws (film)", "Up (film)", "Up (album)", "It", "It (novel)"])
    found = [library.read(title) for title in ("jaws", "Up", "It")]
    assert [result.ok and result.output.partition("\n")[0] for result in found] == ["Jaws (film)", False, "It"]


@pytest.mark.parametrize("corpus", ["question", "file"])
def test_paragraphs_of_one_title_can_all_be_found_and_read(corpus):
    task = task_with(data=str(CASE_FILES / "same-title-a.json"), corpus=corpus)
    search, read, _ = (tool.run for tool in task.open(*task.instances()).tools)
    mill, market = "The mill was built in 1871.", "The town has a weekly market."
    assert [search(query=word).output for word in ("mill", "market")] == [f"Orbeck: {mill}", f"Orbeck: {market}"]
    assert read(title="orbeck").output == f"Orbeck\n[0] {mill}\n\nOrbeck\n[0] {market}"


def test_a_paragraph_that_two_questions_share_is_shown_once():
    assert Library(QUESTION.context * 2).read("Ana") == Library(QUESTION.context).read("Ana")


def test_musiques_layout_runs_and_an_alias_is_right(cli, model_folder, tmp_path):
    data, script = CASE_FILES / "aliases-a.jsonl", CASE_FILES / "aliases-a.script.json"
    flags = ["--agent", "scripted", "--script", script, "--task", "examples=false", "--model", model_folder]
    labels = cli("run", "hotpotqa", "--data", data, *flags, "--out", tmp_path, "--json")["labels"]
    assert [labels[name]["mean"] for name in ("answer_correct", "f1", "answer_contains", "sp_f1")] == [1, 1, 1, None]

    task = task_with(data=str(data))
    [question] = task.instances()
    assert task.oracle(question)[1] == Call(name="read", arguments={"title": "Orbeck"})
    assert "built by the Orbeck Milling Company" in task.open(question).tools[1].run(title="Orbeck").output
    assert task.grade(question, {"answer": "Orbeck Company"})["f1"] == pytest.approx(0.8)
    assert Question.model_validate(question.model_dump()).answers == ("Orbeck Milling Company", "OMC")


def test_musiques_sentences_blank_aliases_and_unanswerable_questions():
    paragraph = {"title": "Mill", "paragraph_text": "J. Roe built it at St. Ives in 1871. It burnt."}
    row = {"id": "q", "question": "Who?", "answer": "Roe", "answer_aliases": [" ", None], "paragraphs": [paragraph]}
    question = Question.model_validate(row)
    assert question.readable == (("Mill", ("J. Roe built it at St. Ives in 1871.", "It burnt.")),)
    assert HotpotQA().grade(question, {"answer": ""})["answer_correct"] is False
    unanswerable = Question.model_validate(row | {"answerable": False})
    assert set(HotpotQA().grade(unanswerable, {"answer": "Roe"}).values()) == {None}


def test_a_title_in_another_case_is_wrong_as_it_is_officially_and_is_named(tmp_path, caplog):
    predictions = saved(tmp_path / "p.json", {"answer": {"q1": "Hague"}, "sp": {"q1": [["ANA", 2]]}})
    assert score_predictions(saved(tmp_path / "data.json", [ROW]), predictions)["sp_f1"] == 0
    assert "1 cited titles, such as 'ANA'" in caplog.text
