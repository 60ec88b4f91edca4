from pathlib import Path

from harness import Run, run_demo
from harness.cli import demo
from tasks.hotpotqa.notes import WithNotes


def settings(model_folder, **changes):
    return demo.SETTINGS.model_copy(update={"model": str(model_folder), "max_turns": 1, "layers": (1,), **changes})


def test_it_answers_its_three_questions_in_few_lines(tmp_path, model_folder, monkeypatch):
    def searched(stored):
        """A random model calls no tool."""
        return stored.trace.token_ids[stored.trace.turns[0].start] % 2 == 0

    monkeypatch.setattr(demo, "searched", searched)
    monkeypatch.setattr(demo, "PROBE", demo.PROBE.model_copy(update={"k": (5,), "draws": 2, "permutations": 19}))
    monkeypatch.setattr(demo, "CAUSAL", demo.CAUSAL.model_copy(update={"limit": 2, "max_new_tokens": 1}))
    found = run_demo(tmp_path, settings(model_folder, limit=32, max_new_tokens=1))
    lines = str(found).splitlines()
    assert found.audit.sound and found.causal.sweep.targets == {"search": 2}
    assert [line.split()[1] for line in lines if "Verdict:" in line] == [f"{found.probe.verdict}.", "inconclusive."]
    assert len(lines) < 30 and "synthetic" in Path(lines[-1].removeprefix("Report: ")).read_text()


def test_it_says_so_when_the_agent_never_varies(tmp_path, model_folder):
    found = run_demo(tmp_path, settings(model_folder, limit=2, agent="oracle"))
    assert found.probe is None and "searched first for 2 questions, and not for 0" in str(found)
    assert "No probe was trained" in str(found) and demo.searched(next(Run(tmp_path).traces())) is True


def test_notes_hold_the_answer_for_about_half_of_the_questions():
    task = WithNotes(WithNotes.Settings(synthetic_count=200))
    asked = {question: task.messages(question)[-1]["content"].split("\n")[0] for question in task.instances()}
    helped = [question for question, notes in asked.items() if question.supporting_titles[0] in notes]
    assert 80 < len(helped) < 120 and all(question.answer in asked[question] for question in helped)
