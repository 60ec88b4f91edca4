from concurrent.futures import ThreadPoolExecutor

import pytest

from probing.claims import admission
from probing.claims.history import read_history
from probing.claims.ledger import Finished, Ledger, Refused, Subject
from probing.claims.spec import Claim
from probing.errors import Refusal
from tests.claim_files import DOSE, claim_values

MODEL = Subject(model="m", weights="w", dtype="float32")


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


def registered(ledger, **changes):
    claim = Claim(**claim_values(**changes))
    admission.register(ledger, claim, "hash")
    return claim


def finish(ledger, claim, bank, subject=MODEL, outcome="passed", **fields):
    ledger.append(Finished(started=admission.admit(ledger, claim, subject, bank), outcome=outcome, **fields))


def test_a_replication_needs_a_fresh_bank_and_seed(ledger):
    first, same_seed = registered(ledger, name="first", level=1), registered(ledger, name="same-seed")
    fresh_seed = registered(ledger, name="fresh-seed", seed=2)
    admission.admit(ledger, first, MODEL, ["a", "b"])
    with pytest.raises(Refusal, match="seed 1 was spent"):
        admission.admit(ledger, same_seed, MODEL, ["c"])
    for alias in ({}, {"model": "a copy"}, {"weights": "rounded", "dtype": "float16"}):
        with pytest.raises(Refusal, match="1 texts of its bank were spent"):
            admission.admit(ledger, fresh_seed, MODEL.model_copy(update=alias), ["b", "c"])
    finish(ledger, fresh_seed, ["c"])
    history = read_history(ledger.folder)
    assert [attempt.outcome for attempt in history.attempts] == ["unfinished", *["refused"] * 4, "passed"]
    assert history.untested == ("same-seed",)


def test_a_bar_cannot_be_moved_once_the_banks_result_is_known(ledger):
    first, together = (registered(ledger, name=name, level=1) for name in ("first", "together"))
    finish(ledger, first, ["a"], outcome="failed", survived=False)
    finish(ledger, together, ["a"], survived=True)
    with pytest.raises(Refusal, match="before this claim was registered"):
        admission.admit(ledger, registered(ledger, name="lower-bar", level=1), MODEL, ["a"])
    finish(ledger, registered(ledger, name="exploring", level=0), ["a"])
    assert read_history(ledger.folder).survival_rate == 0.5


def test_a_claim_has_one_result_for_each_model_and_precision(ledger):
    claim = registered(ledger)
    finish(ledger, claim, ["a"], outcome="interrupted")
    finish(ledger, claim, ["a"], outcome="failed")
    with pytest.raises(admission.AlreadyTested):
        admission.admit(ledger, claim, MODEL, ["a"])
    finish(ledger, claim, ["a"], MODEL.model_copy(update={"dtype": "bfloat16"}))
    finish(ledger, claim, ["a"], Subject(model="n", weights="v", dtype="float32"))
    assert [attempt.level for attempt in read_history(ledger.folder).attempts] == [None, None, 2, 2]


def test_a_claim_tested_again_counts_once_and_must_hold_each_time(ledger):
    for name, results in {"steady": (True, None, True), "lucky": (False, False, True)}.items():
        claim = registered(ledger, name=name, level=0)
        for weights, survived in zip("uvw", results, strict=True):
            finish(ledger, claim, [name], MODEL.model_copy(update={"weights": weights}), survived=survived)
    history = read_history(ledger.folder)
    assert (history.survived, history.correlational, history.survival_rate) == (1, 2, 0.5)


def test_level_3_needs_another_kind_of_intervention_to_have_earned_level_2(ledger):
    def lack(layers=(1,), subject=MODEL, **changes):
        dose = {"experiment": {"dose": {"layers": [1], "sources": ["A", "B"]}}, "criteria": DOSE}
        claim = Claim(**claim_values(**{"name": "x", "level": 3, "builds_on": "band"} | dose | changes))
        return admission.lacking_support(ledger.events(), claim, subject, layers)

    finish(ledger, registered(ledger), ["a"], layers=(0, 1, 2))
    finish(ledger, registered(ledger, name="once", level=1), ["b"], layers=(1,))
    finish(ledger, registered(ledger, name="lost", seed=3), ["c"], outcome="failed", layers=(1,))
    assert lack() is None
    assert "other layers" in lack(layers=(2, 3))
    assert "not passed" in lack(subject=MODEL.model_copy(update={"weights": "v"}))
    assert "not passed" in lack(builds_on="lost")
    assert "level 1" in lack(builds_on="once")
    assert "another behaviour" in lack(behaviour="sums")
    assert "same kind" in lack(**{key: claim_values()[key] for key in ("experiment", "criteria")})


def fill(ledger, count=3):
    for number in range(count):
        ledger.append(Refused(name=f"claim{number}", reason="no"))
    return ledger.folder / "ledger.jsonl"


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: lines[:-1],
        lambda lines: lines[1:],
        lambda lines: [],
        lambda lines: [lines[1], lines[0], lines[2]],
        lambda lines: [lines[0], lines[1].replace(b"no", b"ok"), lines[2]],
        lambda lines: [*lines[:2], lines[2][:-9]],
        lambda lines: [*lines, b"\xff[]\n"],
    ],
)
def test_damage_is_noticed_and_nothing_is_added(ledger, damage):
    path = fill(ledger)
    path.write_bytes(content := b"".join(damage(path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(Refusal, match="damaged"):
        fill(ledger)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["ledger.jsonl", "head.json"])
def test_a_lost_file_is_noticed(ledger, name):
    fill(ledger).with_name(name).unlink()
    with pytest.raises(Refusal, match="damaged"):
        ledger.events()


def test_a_crash_while_appending_and_windows_line_ends_lose_nothing(ledger):
    path = fill(ledger)
    head = path.with_name("head.json").read_bytes()
    fill(ledger, 1)
    path.with_name("head.json").write_bytes(head)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b'{"hash": "ab')
    fill(ledger, 1)
    assert len(ledger.events()) == 5


def test_writers_take_turns(ledger):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: fill(Ledger(ledger.folder), 5), range(4)))
    assert len(ledger.events()) == 20


def test_a_claim_is_not_tested_twice_at_once(ledger):
    claim = registered(ledger)
    with admission.admitted(ledger, claim, MODEL, ["a"]) as line:
        with pytest.raises(Refusal, match="by another command"), admission.admitted(ledger, claim, MODEL, ["a"]):
            pass
        with admission.admitted(ledger, claim, MODEL.model_copy(update={"weights": "other"}), ["a"]):
            ledger.append(Finished(started=line, outcome="passed"))
    assert [attempt.outcome for attempt in read_history(ledger.folder).attempts] == ["passed", "unfinished"]


def test_results_of_two_margin_rules_are_kept_apart(ledger):
    now = MODEL.model_copy(update={"margin_rule": "every_token"})
    base, other = registered(ledger), registered(ledger, name="other", level=0)
    dose = {"experiment": {"dose": {"layers": [1], "sources": ["A", "B"]}}, "criteria": DOSE}
    handle = registered(ledger, name="handle", level=3, builds_on="band", seed=2, **dose)
    finish(ledger, base, ["a"], layers=(1,), survived=True)
    finish(
        ledger,
        other,
        ["c"],
        outcome="failed",
        survived=False,
        subject=MODEL.model_copy(update={"model": "n", "weights": "v"}),
    )
    with pytest.raises(Refusal, match="band has a result by another margin rule"):
        admission.admit(ledger, handle, now, ["b"])

    finish(ledger, base, ["a"], now, outcome="failed", survived=False)
    assert admission.lacking_support(ledger.events(), handle, MODEL, [1]) is None
    assert "has not passed" in admission.lacking_support(ledger.events(), handle, now, [1])
    with pytest.raises(admission.AlreadyTested):
        admission.admit(ledger, base, now, ["a"])
    history = read_history(ledger.folder)
    assert [attempt.superseded for attempt in history.attempts] == [True, False, False, False]
    assert "as in 0.1.0: #1, #2\n" in str(history) and "not in the survival rate: #1\n" in str(history)


def test_a_test_by_the_later_rule_counts_in_the_place_of_the_earlier(ledger):
    finish(ledger, claim := registered(ledger), ["a"], outcome="failed", survived=False)
    now = MODEL.model_copy(update={"margin_rule": "every_token"})
    finish(ledger, claim, ["a"], now, outcome="interrupted")
    assert read_history(ledger.folder).survival_rate == 0
    finish(ledger, claim, ["a"], now, survived=True)
    assert read_history(ledger.folder).survival_rate == 1
