import json

import numpy as np
import pytest

from agents.errors import UserError
from harness import Run, load_dataset, run_task
from harness.memory.pool import admitted, memories_of, risks_of, split
from harness.memory.retrieval import embed
from harness.settings import MemoryStudySettings
from tasks.hotpotqa.memory import MemoryQA, MemorySettings
from tasks.hotpotqa.questions import Question
from tasks.rows import read_rows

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
    monkeypatch.setattr("harness.model.load_model", None)
    assert "had no probes" in cli(*flags, "--test-size", 2)
    assert "other questions" in cli(*flags, "--test-size", 3, code=2)
