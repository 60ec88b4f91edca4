"""Synthetic two-hop questions in HotpotQA's layout: short and easy, so that a tiny model is sometimes right."""

import random
from typing import NamedTuple

from tasks.hotpotqa.questions import Question

_LINKS = [
    ("author", "The author of {work} is {person}."),
    ("director", "The director of {work} is {person}."),
    ("founder", "The founder of {work} is {person}."),
]
_CITY = ("In which city was the {role} of {work} born?", "{person} was born in {value}.")
_LANGUAGE = ("Which language does the {role} of {work} speak?", "{person} can speak {value}.")
_INSTRUMENT = ("Which instrument does the {role} of {work} play?", "{person} can play {value}.")


class _World(NamedTuple):
    """Words to draw from, separated by spaces."""

    given_names: str
    family_names: str
    adjectives: str
    nouns: str
    answers: dict[tuple[str, str], str]


_ASKED = _World(
    "Ada Boris Clara Dev Elsa Felix Greta Hugo Ines Jonas Kira Leo",
    "Brook Castle Dunn Frost Hale Marsh North Pike Reed Stone Vale Wolfe",
    "Amber Silver Quiet Golden Hollow Winter Copper Velvet Crimson Distant",
    "Harbor Garden River Lantern Meadow Tower Orchard Bridge Valley Island",
    {
        _CITY: "Lisbon Oslo Cairo Dublin Madrid Vienna Boston Tokyo",
        _LANGUAGE: "Polish Greek Danish Korean Turkish Hindi Dutch Arabic",
        _INSTRUMENT: "piano violin flute guitar trumpet harp cello drums",
    },
)
_SHOWN = [
    _World("Mona Nils", "Ash Gray", "Iron", "Gate", {_CITY: "Lima Prague"}),
    _World("Omar Pia", "Lake West", "Blue", "Field", {_LANGUAGE: "Finnish Thai"}),
    _World("Rosa Sam", "Ford Wood", "Long", "Road", {_INSTRUMENT: "organ clarinet"}),
]


def synthetic_questions(count: int, seed: int) -> list[Question]:
    """Question `n` depends on the seed and `n` alone, so a longer list starts with the shorter one."""
    return [_question(f"synthetic-{seed}-{number}", _ASKED) for number in range(count)]


def synthetic_examples() -> list[Question]:
    """Worked examples of the same form. They share no name or answer with a question, so copying them never scores."""
    return [_question(f"synthetic-example-{number}", world) for number, world in enumerate(_SHOWN)]


def _question(id_: str, world: _World) -> Question:
    """A work leads to a person, and the person to the answer. A second person, with another answer, distracts."""
    rng = random.Random(id_)
    work = f"{rng.choice(world.adjectives.split())} {rng.choice(world.nouns.split())}"
    given, family = rng.sample(world.given_names.split(), 2), rng.sample(world.family_names.split(), 2)
    person, other = map(" ".join, zip(given, family, strict=True))
    role, link = rng.choice(_LINKS)
    (question, trait), values = rng.choice(list(world.answers.items()))
    answer, wrong = rng.sample(values.split(), 2)
    context = [
        (work, (link.format(work=work, person=person),)),
        (person, (trait.format(person=person, value=answer),)),
        (other, (trait.format(person=other, value=wrong),)),
    ]
    rng.shuffle(context)
    return Question(
        id=id_,
        question=question.format(role=role, work=work),
        answer=answer,
        supporting_facts=((work, 0), (person, 0)),
        context=tuple(context),
    )
