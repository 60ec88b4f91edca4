"""Synthetic two-hop questions in HotpotQA's layout: short and easy, so that a tiny model is sometimes right."""

import random

from tasks.hotpotqa.questions import Question

_GIVEN = ["Ada", "Boris", "Clara", "Dev", "Elsa", "Felix", "Greta", "Hugo", "Ines", "Jonas", "Kira", "Leo"]
_FAMILY = ["Brook", "Castle", "Dunn", "Frost", "Hale", "Marsh", "North", "Pike", "Reed", "Stone", "Vale", "Wolfe"]
_FIRST = ["Amber", "Silver", "Quiet", "Golden", "Hollow", "Winter", "Copper", "Velvet", "Crimson", "Distant"]
_SECOND = ["Harbor", "Garden", "River", "Lantern", "Meadow", "Tower", "Orchard", "Bridge", "Valley", "Island"]
_LINKS = [
    ("author", "{work} is a novel by the author {person}."),
    ("director", "{work} is a film by the director {person}."),
    ("founder", "{work} is a company started by its founder {person}."),
]
_TRAITS = [
    (
        "In which city was the {role} of {work} born?",
        "{person} was born in {value}.",
        ["Lisbon", "Oslo", "Cairo", "Dublin", "Madrid", "Vienna", "Boston", "Tokyo"],
    ),
    (
        "Which language does the {role} of {work} speak?",
        "{person} can speak {value}.",
        ["Polish", "Greek", "Danish", "Korean", "Turkish", "Hindi", "Dutch", "Arabic"],
    ),
    (
        "Which instrument does the {role} of {work} play?",
        "{person} likes to play the {value}.",
        ["piano", "violin", "flute", "guitar", "trumpet", "harp", "cello", "drums"],
    ),
]


def synthetic_questions(count: int, seed: int) -> list[Question]:
    """Question `n` depends on the seed and `n` alone, so a longer list starts with the shorter one."""
    return [_question(f"synthetic-{seed}-{number}") for number in range(count)]


def _question(id_: str) -> Question:
    """A work leads to a person, and the person to the answer. A second person, with another answer, distracts."""
    rng = random.Random(id_)
    work = f"{rng.choice(_FIRST)} {rng.choice(_SECOND)}"
    person, other = map(" ".join, zip(rng.sample(_GIVEN, 2), rng.sample(_FAMILY, 2), strict=True))
    role, link = rng.choice(_LINKS)
    question, trait, values = rng.choice(_TRAITS)
    answer, wrong = rng.sample(values, 2)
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
