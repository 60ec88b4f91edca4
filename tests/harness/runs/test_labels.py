import numpy as np
import pytest

from agents.errors import UserError
from agents.trace import StopReason, Trace, Turn
from harness import Run, grade_run, label_run, run_task
from harness.runs.labels import trace_labels
from tests.harness.doubling import Doubling


@pytest.mark.parametrize(
    ("turn", "can_think", "expected"),
    [
        ({"reasoning": "hm", "reasoning_tokens": 2, "reasoning_closed": True}, True, (True, True)),
        ({"reasoning": "hm", "reasoning_tokens": 2, "reasoning_closed": True}, False, (None, None)),
        ({"reasoning": "\n", "reasoning_tokens": 1, "reasoning_closed": True}, True, (False, True)),
        ({"reasoning": "hm", "reasoning_tokens": 3000, "reasoning_closed": True}, True, (True, False)),
        ({"reasoning": "hm", "reasoning_tokens": 3000, "truncated": True}, True, (True, False)),
        ({"reasoning": "hm", "reasoning_tokens": 100, "truncated": True}, True, (True, None)),
        ({"reasoning": "hm", "reasoning_tokens": 100}, True, (True, False)),
        ({"content": "no block"}, True, (False, None)),
    ],
)
def test_thinking_labels(turn, can_think, expected):
    turns = (Turn(start=0, end=0, **turn),)
    trace = Trace(messages=(), token_ids=(), turns=turns, marks=(), stop_reason=StopReason.TURN_LIMIT)
    labels = trace_labels(trace, can_think)
    assert (labels["has_think_v1"], labels["think_closed"]) == expected
    assert (labels["finished"], labels["hit_turn_limit"]) == (False, True)


def test_a_forced_agent_has_call_labels_and_no_thinking_labels(run_path):
    run = Run(run_path)
    assert run.labels(run.ids()[0]).merged == {
        "finished": True,
        "hit_turn_limit": False,
        "has_think_v1": None,
        "think_closed": None,
        "tool_ok": (False, True, True),
        "correct": True,
        "size": 0.0,
    }


def test_user_labels_add_up_and_survive_a_regrade(run_path, cli, no_model):
    cli("label", run_path, "tests.harness.doubling:first_group")
    label_run(run_path, lambda stored: {"late": np.bool_(stored.attempt), "odd": np.nan, "steps": [1, 2, 3]})
    labels = cli("grade", run_path, "--json")["labels"]
    assert [labels[name]["true"] for name in ("first_group", "late", "correct")] == [4, 4, 4]
    assert (labels["odd"]["missing"], labels["steps"]["mean"], labels["steps"]["known"]) == (8, 2, 24)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda stored: {"correct": True}, "already has the label correct"),
        (lambda stored: {"x": 1 / (1 - stored.attempt)}, "ZeroDivisionError"),
        (lambda stored: {"x": "yes"}, "must be true, false"),
        (lambda stored: {"x": [True]}, "1 values for 3 calls"),
        (lambda stored: {"x": [1, 2, 3] if stored.attempt else 1}, "a list for some"),
        ("no_such_module:f", "cannot import"),
    ],
)
def test_a_bad_label_function_changes_nothing(run_path, function, message):
    before = [file.read_bytes() for file in sorted((run_path / "labels").iterdir())]
    with pytest.raises(UserError, match=message):
        label_run(run_path, function)
    assert [file.read_bytes() for file in sorted((run_path / "labels").iterdir())] == before


def test_deferred_grading_is_done_by_grade(tmp_path, settings):
    summary = run_task(Doubling(Doubling.Settings(defer=True)), tmp_path, settings(limit=2))
    assert summary.ungraded == 2 and "correct" not in summary.labels
    summary = grade_run(tmp_path)
    assert (summary.ungraded, summary.labels["correct"].known) == (0, 2)


def test_a_failed_regrade_keeps_labels_and_changed_data_is_refused(run_path):
    summary = grade_run(run_path, task=Doubling(broken_grades={0}))
    assert (len(summary.errors), summary.labels["correct"].known) == (2, 8)
    with pytest.raises(UserError, match="has changed"):
        grade_run(run_path, task=Doubling(offset=1))


def test_labels_come_from_files_as_people_save_them(run_path, tmp_path, cli, no_model):
    run, file = Run(run_path), tmp_path / "mine.csv"
    file.write_bytes(b"\xef\xbb\xbfInstance_ID;Attempt;Gave up\r\na/b;1;YES\r\n\r\na/b;0;no\r\nA/B;0;\r\n")
    cli("label", run_path, file)
    (tmp_path / "more.jsonl").write_text(f'{{"trace_id": "{run.ids()[0]}", "gave_up": true}}')
    cli("label", run_path, tmp_path / "more.jsonl")
    assert [run.labels(id).merged.get("gave_up") for id in run.ids()] == [True, None, False, True, *[None] * 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("instance_id,mine\nother,1", "no row of"),
        ("instance_id,mine\na/b,1\na/b,0", "different labels"),
        ("instance_id,mine\nA/B,1\na/b,perhaps", "true/false"),
        ("instance_id,correct\na/b,1", "already has the label correct"),
        ("name,mine\na/b,1", "needs an `id`"),
        ("instance_id,group\na/b,g", "has no labels"),
        ("instance_id,mine\na/b,pass", "only `mine` (text, such as 'pass')"),
        ("instance_id;mine;score\na/b;1;0,25", "score = '0,25'"),
        ("My review\ninstance_id,mine\na/b,1", "row 1: 'My review' looks like a title"),
        ("My review, in March;\n;\ninstance_id;mine\na/b;1", "title above the header, which is in row 3"),
    ],
)
def test_a_bad_file_of_labels_changes_nothing(run_path, tmp_path, cli, text, message):
    (tmp_path / "mine.csv").write_text(text)
    assert message in cli("label", run_path, tmp_path / "mine.csv", code=2)
    assert not any(Run(run_path).labels(id).user for id in Run(run_path).ids())


@pytest.mark.parametrize("index", ["Unnamed: 0", ""])
def test_missing_values_are_missing_and_other_columns_are_named(run_path, tmp_path, cli, index):
    rows = ["0,a/b,0,yes,no,Kim", "1,a/b,1,NA,looks odd,Lee", "2,A/B,0,n/a,,Kim", "3,A/B,1,0,,"]
    (file := tmp_path / "mine.csv").write_text("\n".join([f"{index},instance_id,attempt,mine,Remarks,by", *rows]))
    named = "`Unnamed: 0` (no name), `Remarks` (text, such as 'looks odd'), `by` (text, such as 'Kim')"
    assert f"left out: {named}" in cli("label", run_path, file)
    run = Run(run_path)
    assert [own for id in run.ids() if (own := run.labels(id).user)] == [
        {"mine": value} for value in (True, None, None, False)
    ]
