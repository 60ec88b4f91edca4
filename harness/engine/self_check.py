"""Compares the engine's kernels, and the tree scan, with the stock forward pass before anything is recorded."""

import logging
import random
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from agents.errors import InfrastructureError
from harness.engine.executor import Executor
from harness.engine.graphs import WARM_UP
from harness.engine.kernels import Kernels
from harness.engine.reference import plain_logprobs, plain_output
from harness.engine.scheduler import Span
from harness.engine.token_pairs import TokenPair

if TYPE_CHECKING:
    from harness.engine.engine import Engine
    from harness.engine.scan_trees import TreeScan

STOPS = [*range(5, 5 * WARM_UP + 6, 5), *range(80, 84 + WARM_UP)]
"""Short spans, a long one that crosses a page, and single tokens: enough of each that some replay a CUDA graph."""
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
"""Relative error of the model's output. Rounding stays well below it; a wrong cache or mask gives about 1."""


class SelfCheck:
    def __init__(self, model: Any) -> None:
        """Run the stock pass. This comes before the cache takes the device's free memory."""
        self._model = model
        self._tokens = _random_tokens(model, STOPS[-1], random.Random(0))
        self._expected_SD = plain_output(model, self._tokens)[[stop - 1 for stop in STOPS]].float().to(model.device)

    def first_exact(self, candidates: list[Kernels], engine: "Engine") -> Executor:
        """An executor with the first kernels that pass."""
        for kernels in candidates:
            try:
                executor = Executor(self._model, engine.layers, kernels, engine.cache)
                distances_S = (self._outputs(executor, engine) - self._expected_SD).norm(dim=-1)
                # The second largest: in a mixture of experts, rounding can send one token to another expert.
                error = float((distances_S / self._expected_SD.norm(dim=-1)).nan_to_num(torch.inf).topk(2).values[-1])
            except Exception as fault:  # a compiler or driver can fail in any way
                if kernels is candidates[-1]:
                    raise
                problem = f"the {kernels.name} kernels failed: {fault}"
            else:
                if error <= TOLERANCE[self._model.dtype]:
                    return executor
                problem = f"the {kernels.name} kernels differ from the stock forward pass by {error:.2g} (relative)"
            if kernels is not candidates[-1]:
                logging.getLogger(__name__).warning("%s; trying slower ones", problem)
        raise InfrastructureError(f"cannot run this {self._model.config.model_type} model exactly: {problem}")

    def _outputs(self, executor: Executor, engine: "Engine") -> Tensor:
        sequence, allocation, outputs = engine.sequence(), engine.cache.allocate(), []
        sequence.append(self._tokens)
        try:
            engine.cache.grow(allocation, STOPS[-1])
            for stop in STOPS:
                executor.run([Span(sequence, allocation, allocation.length, stop)])
                outputs.append(sequence.last_output)
        finally:
            engine.cache.release(allocation)
        return torch.stack(outputs).float()


def check_trees(model: Any, trees: "TreeScan") -> None:
    """Refuse a tree scan whose margins are not those of the stock pass. A margin passes through all of the model."""
    rng, pairs, expected, spreads = random.Random(0), [], [], []
    stem, *endings = (tuple(_random_tokens(model, count, rng)) for count in (4, 6, 6))
    for text in (stem + ending for ending in endings):
        logprobs_TV = plain_logprobs(model, text[:-1])
        for at in range(len(stem) + 1, len(text)):
            next_V, [other] = logprobs_TV[at - 1], _random_tokens(model, 1, rng)
            # The first pair needs a normaliser, and the second two single logits.
            pairs += [TokenPair(text[: at + 1], text[:at]), TokenPair(text[: at + 1], (*text[:at], other))]
            expected += [next_V[text[at]], next_V[text[at]] - next_V[other]]
            spreads += [next_V.std()] * 2
    margins_P = trees.margins(pairs, [()], lambda _: None)[0][0]
    # A fault in one branch or in one kind of pair spoils half of them, and rounding only the odd one.
    error = float(((margins_P - torch.stack(expected)).abs() / torch.stack(spreads)).quantile(0.75))
    if not error <= TOLERANCE[model.dtype]:
        raise InfrastructureError(
            f"cannot scan this {model.config.model_type} model exactly: its margins differ from the stock forward "
            f"pass by {error:.2g} deviations of its logits"
        )


def _random_tokens(model: Any, count: int, rng: random.Random) -> list[int]:
    return rng.choices(range(min(model.config.vocab_size, 2000)), k=count)
