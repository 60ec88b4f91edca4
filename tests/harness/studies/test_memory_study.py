import json

import numpy as np
import pytest

from agents.errors import UserError
from harness import Run, load_dataset, run_task
from harness.runs.stored import StoredLabels
from harness.studies.memory.pool import admitted, memories_of, risks_of, split
from harness.studies.memory.retrieval import embed
from harness.studies.settings import MemoryStudySettings
from tasks.hotpotqa.memory import MemoryQA, MemorySettings, RemindedQuestion
from tasks.hotpotqa.questions import Question
from tasks.rows import read_rows
from tests.tiny import save_tiny_model

RETRIEVER = MemoryStudySettings(model="m").retriever


def question(id, text, answer="yes"):
    return Question(id=id, question=text, answer=answer)


def test_embeddings_match_the_numbers_that_sentence_transformers_publishes():
    vectors = embed(RETRIEVER, ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."])
    assert (vectors @ vectors.T)[np.triu_indices(3, 1)] == pytest.approx([0.6660, 0.1046, 0.1411], abs=1e-4)


def test_a_pool_question_is_never_a_test_question():
    twice = [question(f"q{n}", f"Is {n // 2} odd" + "?" * (n % 2)) for n in range(20)]
    pool, test = split(twice, 5, 5, seed=0)
    assert len({q.question.rstrip("?") for q in pool + test}) == 10
    with pytest.raises(UserError, match="the data gives 5 and 5"):
        split(twice, 5, 6, seed=0)
    with pytest.raises(UserError, match="test_1 is also a pool question"):
        split([question("train_1", "Why?"), question("test_1", "why")], 1, 1, seed=0)


def test_the_gate_admits_what_its_probes_expect_to_be_right(settings, tmp_path):
    # The noop agent always answers "noanswer", which is right where the prompt ends in an exclamation mark.
    rows = [question(f"q{n}", f"{n}" + ["? why so?", " now stop!"][n % 2], ["x", "noanswer"][n % 2]) for n in range(32)]
    (tmp_path / "q.json").write_text(json.dumps([row.model_dump() for row in rows]))
    task = MemoryQA(MemorySettings(data=str(tmp_path / "q.json"), examples=False))
    run_task(task, tmp_path / "pool", settings(agent="noop"))
    run = Run(tmp_path / "pool")
    risks = risks_of(run, 3, seed=0)
    pools = admitted(memories_of(run, rows), risks, seed=0)
    assert risks.untrained_because is None and len(risks.probes) == 2
    assert {memory.id for memory in pools["ensemble-gated"]} == {row.id for row in rows[1::2]}
    assert (len(pools["none"]), len(pools["all-admit"])) == (0, 32) and 8 < len(pools["random-50"]) < 24


def test_the_study_runs_resumes_and_says_what_it_could_not_do(model_folder, tmp_path, cli, monkeypatch):
    flags = ["memory-study", "--model", model_folder, "--data", "synthetic", "--pool-size", 4, "--no-thinking"]
    flags += ["--constrain", "--max-new-tokens", 64, "--no-examples", "--device", "cpu", "--out", tmp_path]
    study = cli(*flags, "--test-size", 2, "--json")
    assert (study["label"], study["verdict"]) == ("answer_correct", "too_few") and study["risks"]["untrained_because"]
    assert study["conditions"]["none"]["labels"]["has_think_v1"]["missing"] == 2
    rows = load_dataset([tmp_path / name for name in study["conditions"]]).rows
    assert (len(rows["instance_id"].unique()), len(rows["group"].unique())) == (2, 4)
    pool = {q.id for q in read_rows(tmp_path / "prompts" / "pool.json", Question)}
    for row in json.loads((tmp_path / "prompts" / "all-admit.json").read_text()):
        assert row["id"] not in pool and row["memories"] and {memory["id"] for memory in row["memories"]} <= pool
    monkeypatch.setattr("harness.engine.load_model", None)
    assert "had no probes" in cli(*flags, "--test-size", 2)
    assert "other questions" in cli(*flags, "--test-size", 3, code=2)


def test_a_reply_without_an_answer_is_no_evidence_of_risk(settings, tmp_path):
    rows = [question(f"q{n}", f"{n}?", "noanswer").model_dump() for n in range(4)]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    run_task(MemoryQA(MemorySettings(data=str(tmp_path / "q.json"))), tmp_path / "pool", settings(agent="noop"))
    run = Run(tmp_path / "pool")
    for stored in list(run.traces())[1:]:
        cut = stored.model_copy(update={"submission": {}})
        run.add(cut, run.activations(stored.id), StoredLabels(task={"answer_correct": False}))
    assert risks_of(run, 3, seed=0).by_memory == {"q0": 0}


@pytest.fixture(scope="module")
def thinking(tmp_path_factory):
    """Qwen3's template leaves it to the model whether to reason."""
    model = save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", "qwen3")
    flags = ["memory-study", "--model", model, "--data", "synthetic", "--thinking", "--no-examples", "--device", "cpu"]
    return [*flags, "--layers", 2, "--temperature", 20, "--pool-size", 6, "--test-size", 12]


def test_with_thinking_on_the_study_probes_it_and_a_report_shows_its_runs_and_probe(thinking, tmp_path, cli):
    study = cli(*thinking, "--constrain", "--max-new-tokens", 64, "--out", tmp_path / "study", "--json")
    assert (study["label"], list(study["probes"])) == ("has_think_v1", ["has_think_v1", "answer_correct"])
    assert study["verdict"] == study["probes"]["has_think_v1"]["across"]["verdict"]
    thought = {s.instance_id: s.trace.turns[0].reasoning or "" for s in Run(tmp_path / "study/pool").traces()}
    shown = [m for row in read_rows(tmp_path / "study/prompts/all-admit.json", RemindedQuestion) for m in row.memories]
    assert any(m.reasoning for m in shown) and all(m.reasoning == thought[m.id] for m in shown)
    sections = cli("report", tmp_path / "study", "--out", tmp_path / "study.html", "--json")["sections"]
    assert set(sections) == {f"study/{name}" for name in ("pool", *study["conditions"], "probes/has_think_v1")}


def test_a_pool_without_answers_stops_the_study(thinking, tmp_path, cli):
    assert "there are no memories" in cli(*thinking, "--max-new-tokens", 4, "--out", tmp_path, code=2)
