from collections import Counter
from itertools import islice

import pytest

from agents.errors import UserError
from tasks.pairs import GENERATORS, Pair, held_out, read_pairs


@pytest.mark.parametrize("name", GENERATORS)
def test_no_word_gives_the_label_away_at_any_even_size(name):
    for seed, size in enumerate((2, 10, 500)):
        pairs = list(islice(GENERATORS[name](seed), size))
        good, bad = (
            Counter(word for pair in pairs for word in getattr(pair, side).split()) for side in ("good", "bad")
        )
        assert good == bad
        assert pairs == list(islice(GENERATORS[name](seed), size))


@pytest.mark.parametrize("name", GENERATORS)
def test_seeds_share_no_sentence(name):
    texts = [text for seed in (0, 1, 2, 999) for pair in GENERATORS[name](seed) for text in (pair.good, pair.bad)]
    assert len(set(texts)) == len(texts) > 4 * 2 * 1900
    with pytest.raises(UserError, match="0 to 999"):
        next(GENERATORS[name](1000))


def test_generated_labels_are_right():
    for pair in islice(GENERATORS["arithmetic"](3), 200):
        for text, valid in ((pair.good, True), (pair.bad, False)):
            first, _, second, _, total = text.split()[-5:]
            assert (int(first) + int(second) == int(total)) == valid
    pairs = list(islice(GENERATORS["agreement"](3), 200))
    for singular, plural in zip(pairs[::2], pairs[1::2], strict=True):
        assert plural.good.split()[1] == singular.good.split()[1] + "s"
        assert [text.split()[-2][-1] == "s" for text in (singular.good, singular.bad)] == [True, False]
        assert [text.split()[-2][-1] == "s" for text in (plural.good, plural.bad)] == [False, True]


def test_a_bank_loses_repeats_and_whatever_the_estimation_set_holds():
    seen = [Pair("He runs.", "He run.", "1")]
    fresh = Pair("We sing.", "We sings.", "2")
    bank = [Pair("They run.", "he  RUN", "3"), fresh, fresh, Pair("I am.", "I is.", "1")]
    assert list(held_out(bank, seen)) == [fresh]


def test_files_of_pairs(tmp_path):
    (tmp_path / "a.csv").write_text("Good;Bad\r\nHe runs. ;He run.\r\n;\r\n", encoding="utf-8-sig")
    (tmp_path / "a.jsonl").write_text('{"sentence_good": "He runs.", "sentence_bad": "He run.", "pairID": "0"}')
    assert (
        read_pairs(tmp_path / "a.csv") == read_pairs(tmp_path / "a.jsonl") == [Pair("He runs.", "He run.", "He runs.")]
    )
    (tmp_path / "b.csv").write_text("good,bad\nHe runs.,\n")
    with pytest.raises(UserError, match="row 2, field 'bad'"):
        read_pairs(tmp_path / "b.csv")
