"""A small valid claim, to vary in tests."""

import json

BAND = {"kind": "band_damage", "band": [0, 2], "at_least": 0.5, "relative": True}
DOSE = [{"kind": kind} for kind in ("monotone", "halved", "random_change")]


def claim_values(**changes):
    return {
        "name": "band",
        "hypothesis": "The direction is used.",
        "behaviour": "cue",
        "model": "model",
        "level": 2,
        "seed": 1,
        "bank": {"generator": "agreement", "seed": 1, "size": 16},
        "estimation": {"generator": "agreement", "seed": 100, "size": 32},
        "experiment": {"erase": {"sources": ["A", "B"]}},
        "criteria": [BAND],
    } | changes


def write_claim(folder, **changes):
    values = claim_values(**changes)
    path = folder / f"{values['name']}.toml"
    path.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in values.items()))
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)
