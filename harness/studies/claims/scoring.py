"""A model that scores pairs, and `rollprobe pairs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from agents.codec import ChatCodec
from agents.errors import InfrastructureError, UserError
from harness.common.arguments import Progress, silent
from harness.engine import Skip
from harness.engine.loaded_model import hub_commit, load_codec, load_weights
from harness.engine.scan import Scanner
from harness.engine.settings import ModelSpec
from harness.engine.start_token import start_ids, text_ids
from harness.engine.token_pairs import TokenPair
from harness.studies.settings import PairsSettings
from probing.claims.evidence import Mean, Measured, Value
from probing.claims.margin_rule import AFTER_FIRST_TOKEN, EVERY_TOKEN, MarginRule, described
from tasks.pairs import Pair, read_pairs
from tasks.pairs.bank import Text


@dataclass(frozen=True)
class PairModel:
    scanner: Scanner
    codec: ChatCodec
    revision: str | None

    @classmethod
    def load(cls, spec: ModelSpec) -> Self:
        codec = load_codec(spec)
        return cls(Scanner(load_weights(spec), spec), codec, hub_commit(spec))

    @cached_property
    def _start(self) -> list[int]:
        return start_ids(self.codec.tokenizer)

    @property
    def start_token(self) -> str:
        return self.codec.vocabulary.decode(self._start)

    def encode(self, text: Text) -> tuple[int, ...]:
        """After the start token, with no chat template. Ids from a trace already begin with a token that is given."""
        if not isinstance(text, str):
            return text
        if not (ids := text_ids(self.codec.tokenizer, text)):
            raise UserError(f"the tokenizer makes no token of {text!r:.80}, so there is nothing to score")
        return (*self._start, *ids)

    def tokens(self, pairs: Sequence[Pair]) -> list[TokenPair]:
        encoded = [TokenPair(self.encode(pair.good), self.encode(pair.bad), pair.context) for pair in pairs]
        self.scanner.check(encoded)
        return encoded


class PairScores(Measured):
    pairs: int
    margin: float
    margin_low: Value
    margin_high: Value
    accuracy: float
    """The share of pairs whose margin is positive."""
    dtype: str
    skip_layers: tuple[int, ...]
    margin_rule: MarginRule = AFTER_FIRST_TOKEN
    start_token: str | None = None

    def __str__(self) -> str:
        margin = Mean(mean=self.margin, low=self.margin_low, high=self.margin_high)
        rule = described(self.margin_rule, self.start_token)
        return f"margin {margin}, accuracy {self.accuracy:.3f}, on {self.pairs} pairs ({rule})"


def score_pairs(path: str | Path, settings: PairsSettings, progress: Progress = silent) -> PairScores:
    """The mean of log p(good) - log p(bad) over a file of pairs, with its 95% interval."""
    pairs, skipped = read_pairs(path)[: settings.limit], tuple(sorted(set(settings.skip_layers)))
    model = PairModel.load(ModelSpec.of(settings))
    margins_P = model.scanner.margins(model.tokens(pairs), [[Skip(layer) for layer in skipped]], progress).margins_CP[0]
    if not np.isfinite(margins_P).all():
        raise InfrastructureError(f"the model's log-probabilities are not finite in {settings.dtype}")
    margin = Mean.of(margins_P, [pair.group for pair in pairs])
    return PairScores(
        pairs=len(pairs),
        margin=margin.mean,
        margin_low=margin.low,
        margin_high=margin.high,
        accuracy=(margins_P > 0).mean(),
        dtype=settings.dtype,
        skip_layers=skipped,
        margin_rule=EVERY_TOKEN,
        start_token=model.start_token,
    )
